#pragma once

#include <string>
#include <vector>

#include "isoloss/conformance/diagnosis/failed_trial.h"

namespace isoloss::conformance {

// The fewest faults of weightings.h, at most two, that predict the wrong loss or update in the counterexample and in
// fresh cases in which look-alikes differ. Empty if none do, or if other faults do just as well.
std::vector<std::string> weighting_faults(const FailedTrial& failed);

}  // namespace isoloss::conformance
