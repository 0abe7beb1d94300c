#pragma once

#include "isoloss/conformance/diagnosis/inquiry.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

// Measures the divisors, and names the fault if exactly one explanation survives. It never sees the subject's name.
reports::Diagnosis diagnose(Inquiry inquiry);

}  // namespace isoloss::conformance
