#pragma once

#include "isoloss/conformance/judge/loss_function.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

// Names the fault behind a failed call of a loss function, if further calls bear one out.
reports::Diagnosis diagnose(LossFunction& function, const LossTrial& trial, LossAspect aspect);

}  // namespace isoloss::conformance
