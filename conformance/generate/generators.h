#pragma once

#include <cstdint>
#include <functional>
#include <type_traits>
#include <vector>

#include "isoloss/conformance/case/case.h"
#include "isoloss/conformance/case/loss_case.h"
#include "isoloss/conformance/subject/subject.h"

namespace isoloss::conformance {

// How the targets of a step are spread over its micro-batches.
enum class Counts : uint8_t {
  kEqual,
  kUneven,
  kSomeEmpty,
  kThousands,  // uneven, and so many that no 16-bit float holds the largest count or the step's
};

struct Shape {
  int world_size = 1;
  int accumulation_steps = 1;
  int steps = 1;
  bool short_window = false;  // needs accumulation_steps > 1
  Counts counts = Counts::kEqual;
  std::optional<Dtype> dtype;          // the subject's usual one if not given
  std::optional<Objective> objective;  // likewise
  std::optional<int> rows;             // in each micro-batch
  std::optional<int> targets;          // in each micro-batch, if counts are equal
};

// Draws a model and samples for the shape, as far as the subject's declared data allows: with left and right padding,
// masked prompts and gaps in the labels. Counts other than kEqual need more than one micro-batch in the first step.
Case draw_case(const Declaration& declaration, const Shape& shape);

// The causal-LM loss, unless the subject declares only others.
Objective usual_objective(const Declaration& declaration);

// A factor that stays the same throughout a case, if the subject has a scaler.
std::optional<Scaler> steady_scaler(const Declaration& declaration, double factor);

// Strictly smaller cases, the boldest cuts first.
std::vector<Case> smaller_cases(const Case& c);
// Only sizes change, so that a smaller case is still one of its property.
std::vector<LossCase> smaller_cases(const LossCase& c);

// Follows smaller cases for as long as one of them still fails.
template <typename AnyCase>
AnyCase shrink(const AnyCase& c, const std::function<bool(const std::type_identity_t<AnyCase>&)>& still_fails);

}  // namespace isoloss::conformance
