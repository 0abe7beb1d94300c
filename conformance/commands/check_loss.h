#pragma once

#include <string>

#include "isoloss/conformance/commands/run.h"

namespace isoloss::commands {

// The kernel suite on one loss function, added to the run's report.
void check_loss(Run& run, const std::string& name);

}  // namespace isoloss::commands
