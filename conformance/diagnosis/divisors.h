#pragma once

#include <optional>

#include "isoloss/conformance/diagnosis/failed_trial.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

// What the subject divided each micro-batch's summed loss by, in the loss or the update that is wrong. This assumes no
// particular fault. Nothing if the failure is of another kind, or the case is too large to tell.
std::optional<reports::Divisors> measure_divisors(const FailedTrial& failed);

// "The update divides the micro-batches by 2 and 4, where 3 is right."
std::string describe(const reports::Divisors& divisors, const Case& c);

}  // namespace isoloss::conformance
