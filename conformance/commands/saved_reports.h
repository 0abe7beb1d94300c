#pragma once

#include <string>

#include "isoloss/conformance/commands/outputs.h"

// The commands that only read reports.
namespace isoloss::commands {

reports::ExitStatus run_diff(const std::string& old_file, const std::string& new_file, const Outputs& outputs);

reports::ExitStatus run_render(const std::string& file, const Outputs& outputs, bool verbose);

}  // namespace isoloss::commands
