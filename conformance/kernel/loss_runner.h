#pragma once

#include <vector>

#include "isoloss/conformance/kernel/loss_function.h"
#include "isoloss/conformance/runner.h"
#include "isoloss/conformance/suites/kernel.h"

namespace isoloss::conformance {

// Those of the kernel suite that match the settings' patterns.
std::vector<const LossProperty*> selected_loss_properties(const Settings& settings);

// Draws the property's cases, and shrinks and explains the first that fails.
reports::Result check_loss(LossFunction& function, const LossProperty& property, const Settings& settings);

// The same for one case that has failed before.
reports::Result replay_loss(LossFunction& function, const LossProperty& property, const LossCase& c);

}  // namespace isoloss::conformance
