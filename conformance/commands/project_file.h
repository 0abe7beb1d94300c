#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace isoloss::commands {

struct Setting {
  std::string key;
  std::vector<std::string> values;  // as they would be typed
  std::string place;                // the file and the line, for messages
};

// Each pyproject.toml in the current folder and above it, the nearest first.
std::vector<std::filesystem::path> project_files();

// The table [tool.isoloss] of this file, if it has one, or its table for `command`. Throws InputError.
std::optional<std::vector<Setting>> read_settings(const std::filesystem::path& file, const std::string& command = "");

// Its `options`.
std::vector<std::string> options_in(const std::filesystem::path& file);

}  // namespace isoloss::commands
