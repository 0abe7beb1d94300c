#pragma once

#include "isoloss/conformance/kernel/loss_function.h"
#include "isoloss/conformance/settings.h"
#include "isoloss/conformance/suites/kernel.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

// Draws the property's cases, and shrinks and explains the first that fails.
reports::Result check_loss(LossFunction& function, const LossProperty& property, const Settings& settings);

// The same for one case that has failed before.
reports::Result replay_loss(LossFunction& function, const LossProperty& property, const LossCase& c);

}  // namespace isoloss::conformance
