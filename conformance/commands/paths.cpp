#include "isoloss/conformance/commands/paths.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/reports/options.h"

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

namespace fs = std::filesystem;

std::string Move::path(const std::string& path) const {
  if (from == to || path.empty() || path.front() == '/') return path;
  const fs::path here = fs::current_path();
  return (here / from / path).lexically_normal().lexically_relative((here / to).lexically_normal());
}

std::string Move::subject(const std::string& name) const {
  const size_t colon = name.rfind(':');
  return colon == std::string::npos ? name : path(name.substr(0, colon)) + name.substr(colon);
}

std::string Move::model(const std::string& name) const {
  std::error_code ignored;
  return name != "all" && fs::exists(from / name, ignored) ? path(name) : subject(name);
}

std::string Move::option(const std::string& option) const {
  if (from == to) return option;
  return reports::with_values(option, [&](const reports::OptionValue& value) -> std::optional<std::string> {
    // A bare word, such as `data`, is a setting even where a folder has that name.
    if (value.text.find_first_of("./") == std::string::npos || !file_named(value.text, from)) return std::nullopt;
    return model(value.text);
  });
}

std::optional<fs::path> file_named(const std::string& name, const fs::path& folder) {
  for (const std::string& path : {name, name.substr(0, name.rfind(':'))}) {
    if (std::error_code ignored; !path.empty() && fs::exists(folder / path, ignored)) return folder / path;
  }
  return std::nullopt;
}

std::vector<fs::path> files_of_options(const Arguments& arguments) {
  std::vector<fs::path> files;
  for (const std::string& option : arguments.options) {
    for (const reports::OptionValue& value : reports::values_of(option)) {
      if (const auto file = file_named(value.text, arguments.folder)) files.push_back(*file);
    }
  }
  return files;
}

fs::path python_package() { return from_launcher("ISOLOSS_PACKAGE"); }

std::vector<std::string> python_worker(const std::string& python, const fs::path& folder) {
  std::vector<std::string> command{interpreter(python), python_package() / "worker" / "start.py"};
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
