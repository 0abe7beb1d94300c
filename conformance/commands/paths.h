#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/commands/arguments.h"

// The paths within arguments. A folder is named from the current one, which is the empty path.
namespace isoloss::commands {

// For one path and two folders: the path that leads from `to` to where this one leads from `from`.
struct Move {
  std::filesystem::path from;
  std::filesystem::path to;

  std::string path(const std::string& path) const;
  // Of a subject or a model, which may be a path, FILE.py:FUNCTION, or a name that is left alone.
  std::string subject(const std::string& name) const;
  std::string model(const std::string& name) const;
  // Of each file that an option names.
  std::string option(const std::string& option) const;
};

// The file or folder that exists under this name, or under its part before a colon.
std::optional<std::filesystem::path> file_named(const std::string& name, const std::filesystem::path& folder);

std::vector<std::filesystem::path> files_of_options(const Arguments& arguments);

// The command that starts a Python worker. `python` is an interpreter or an environment's folder; if it is empty, the
// worker runs in isoloss's own environment. It works in `folder`, or else in the current one. Throws UsageError.
std::vector<std::string> python_worker(const std::string& python, const std::filesystem::path& folder = {});

// The folder of the Python package.
std::filesystem::path python_package();

// That interpreter, as the user would type it here.
std::string python_command(const std::string& python);

}  // namespace isoloss::commands
