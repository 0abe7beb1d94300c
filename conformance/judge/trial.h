#pragma once

#include <vector>

#include "isoloss/conformance/judge/expectation.h"

namespace isoloss::conformance {

// One run of a case, with all that a property needs to judge it.
struct Trial {
  Case c;
  Weights initial;
  Trace observed;
  // Ends before the first step that has no trustworthy answer: one that is ill-conditioned, or that starts from weights
  // which are missing, not finite, or not the same on all ranks.
  std::vector<Expected> expected;
};

Trial run_trial(Subject& subject, Oracle& oracle, const Case& c, const RunOptions& options);

}  // namespace isoloss::conformance
