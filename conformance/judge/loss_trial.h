#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "isoloss/conformance/judge/judgement.h"
#include "isoloss/conformance/oracle/exact_loss.h"

namespace isoloss::conformance {

// One run of a case, with its answer if it completed.
struct LossTrial {
  LossCase c;
  Trace observed;
  ExactLoss exact;
};

enum class LossAspect : uint8_t { kLoss, kGradient, kBoth, kInputs };

// Our own ops are held to the `strict` bounds; docs/suites.md gives both. A function that raised or hung fails.
// The judgement's `value` is "loss", "gradient", "inputs", or "call" for a failure of the call as a whole.
Judgement judge(const LossTrial& trial, LossAspect aspect, bool strict);

}  // namespace isoloss::conformance
