#pragma once

#include "isoloss/conformance/commands/arguments.h"
#include "isoloss/reports/report.h"

namespace isoloss::commands {

// Runs the training suites on `arguments.subjects`, and then the kernel suite on `arguments.losses`.
reports::ExitStatus run_check(Arguments arguments);

}  // namespace isoloss::commands
