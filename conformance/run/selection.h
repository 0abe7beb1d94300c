#pragma once

#include <string>
#include <vector>

#include "isoloss/conformance/judge/property.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/conformance/suites/kernel.h"
#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {

// The properties that the settings' suites and patterns ask for: of the training suites, and of the kernel suite.
std::vector<const Property*> selected_properties(const Settings& settings);
std::vector<const LossProperty*> selected_loss_properties(const Settings& settings);

// Null if the training suites have none.
const Property* property_named(const std::string& name);

}  // namespace isoloss::conformance
