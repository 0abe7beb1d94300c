#pragma once

#include "isoloss/conformance/commands/arguments.h"

namespace isoloss::commands {

// Prints the subjects, found or missing under `python`, the suites and the faults.
void run_list(const Arguments& arguments);

}  // namespace isoloss::commands
