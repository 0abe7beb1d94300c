#pragma once

#include "isoloss/conformance/diagnosis/failed_trial.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

// Measures the divisors, and names the fault if exactly one explanation survives. It never sees the subject's name.
reports::Diagnosis diagnose(FailedTrial failed);

}  // namespace isoloss::conformance
