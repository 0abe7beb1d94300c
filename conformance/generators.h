#pragma once

#include <cstdint>

#include "isoloss/conformance/subject.h"

namespace isoloss::conformance {

// How the targets of a step are spread over its micro-batches.
enum class Counts : uint8_t { kEqual, kUneven, kSomeEmpty };

struct Shape {
  int world_size = 1;
  int accumulation_steps = 1;
  int steps = 1;
  bool short_window = false;  // needs accumulation_steps > 1
  Counts counts = Counts::kEqual;
  std::optional<Dtype> dtype;  // the subject's usual one if not given
  std::optional<int> rows;     // in each micro-batch
  bool unbroken = false;       // no left padding, and no gaps between targets
};

// Draws a model and samples for the shape, with left and right padding and masked prompts. Counts other than kEqual
// need more than one micro-batch in the first step.
Case draw_case(const Declaration& declaration, const Shape& shape);

// A factor that stays the same throughout a case, if the subject has a scaler.
std::optional<Scaler> steady_scaler(const Declaration& declaration, double factor);

}  // namespace isoloss::conformance
