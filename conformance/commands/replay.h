#pragma once

#include "isoloss/conformance/commands/arguments.h"

namespace isoloss::commands {

// Runs a report's counterexamples again, as the report says they were run. `arguments` has the flags that were given.
reports::ExitStatus run_replay(const std::string& file, Arguments& arguments, bool has_timeout);

}  // namespace isoloss::commands
