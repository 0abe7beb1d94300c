#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "isoloss/conformance/kernel/exact.h"

namespace isoloss::conformance {

// One run of a case, with its answer if it completed.
struct LossTrial {
  LossCase c;
  Observation observed;
  ExactLoss exact;
};

enum class LossAspect : uint8_t { kLoss, kGradient, kBoth, kInputs };

struct LossJudgement {
  bool fails = false;
  std::string message;
  std::string quantity = "call";  // or "loss", "gradient" or "inputs"
  int64_t index = 0;              // of the number that failed, or that came nearest to it
  std::optional<double> expected;
  std::optional<double> observed;
  double error = 0;
  double tolerance = 0;
};

// Our own ops are held to the `strict` bounds; docs/tolerances.md gives both. A function that raised or hung fails.
LossJudgement judge(const LossTrial& trial, LossAspect aspect, bool strict);

}  // namespace isoloss::conformance
