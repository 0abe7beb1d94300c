#include "isoloss/conformance/commands/python.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "isoloss/conformance/commands/usage_error.h"

namespace isoloss::commands {
namespace {

namespace fs = std::filesystem;

// The `isoloss` launcher sets these.
std::string from_launcher(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr)
    throw UsageError("start this program through scripts/run or the `isoloss` command, not directly");
  return value;
}

std::vector<fs::path> candidates(const std::string& python) {
  std::vector<fs::path> paths{fs::path(python) / "bin" / "python", fs::path(python) / "bin" / "python3", python};
  const char* search_path = std::getenv("PATH");
  if (search_path != nullptr && python.find('/') == std::string::npos) {
    std::istringstream folders(search_path);
    for (std::string folder; std::getline(folders, folder, ':');) paths.push_back(fs::path(folder) / python);
  }
  return paths;
}

std::string interpreter(const std::string& python) {
  if (python.empty()) return from_launcher("ISOLOSS_PYTHON");
  for (const fs::path& path : candidates(python)) {
    std::error_code ignored;
    // Not resolved: a virtual environment is found from the link's own place.
    if (fs::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0) return fs::absolute(path);
  }
  throw UsageError(
      fmt::format("--python: there is no Python at '{}'; give an interpreter or an environment's folder", python));
}

}  // namespace

std::vector<std::string> python_worker(const std::string& python, const fs::path& folder) {
  std::vector<std::string> command{interpreter(python),
                                   fs::path(from_launcher("ISOLOSS_PACKAGE")) / "worker" / "start.py"};
  if (!folder.empty()) command.push_back(folder);
  return command;
}

std::string python_command(const std::string& python) {
  const fs::path path = interpreter(python);
  const char* active = std::getenv("VIRTUAL_ENV");
  if (active != nullptr && path.parent_path() == fs::path(active) / "bin") return "python";
  std::error_code ignored;
  const fs::path relative = path.lexically_relative(fs::current_path(ignored));
  return relative.has_parent_path() && *relative.begin() != ".." ? relative : path;
}

}  // namespace isoloss::commands
