#pragma once

#include "arguments.h"

namespace isoloss::cli {

// Runs a report's counterexamples again, as the report says they were run. `arguments` has the flags that were given.
reports::ExitStatus run_replay(const std::string& file, Arguments& arguments, bool has_timeout);

}  // namespace isoloss::cli
