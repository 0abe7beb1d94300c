#pragma once

#include <vector>

#include "isoloss/conformance/oracle.h"
#include "isoloss/conformance/subject.h"

namespace isoloss::conformance {

// The right answer for one step, from the weights that the subject held before it. Tolerances are absolute.
struct Expected {
  Weights before;
  double loss = 0;
  double loss_tolerance = 0;
  Weights update;
  double update_tolerance = 0;  // on the L2 distance
};

// One run of a case, with all that a property needs to judge it.
struct Trial {
  Case c;
  Weights initial;
  Observation observed;
  // Ends before the first step that has no trustworthy answer: one that is ill-conditioned, or that starts from weights
  // which are missing, not finite, or not the same on all ranks.
  std::vector<Expected> expected;
};

Trial run_trial(Subject& subject, Oracle& oracle, const Case& c, const RunOptions& options);

// The factor by which each micro-batch's summed token losses enter the step's loss.
std::vector<double> right_shares(const Step& step, Reduction reduction);

// How far two copies of these weights may lie apart through rounding alone.
double rounding_of(const Weights& weights);

}  // namespace isoloss::conformance
