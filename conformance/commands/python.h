#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace isoloss::commands {

// The command that starts a Python worker. `python` is an interpreter or an environment's folder; if it is empty, the
// worker runs in isoloss's own environment. It works in `folder`, or else in the current one. Throws UsageError.
std::vector<std::string> python_worker(const std::string& python, const std::filesystem::path& folder = {});

// That interpreter, as the user would type it here.
std::string python_command(const std::string& python);

}  // namespace isoloss::commands
