#pragma once

#include <string>
#include <vector>

namespace isoloss::cli {

struct Setting {
  std::string key;
  std::vector<std::string> values;  // as they would be typed
  std::string place;                // the file and the line, for messages
};

// The table [tool.isoloss] of this file, if it has one. Throws InputError.
std::vector<Setting> read_settings(const std::string& file);

}  // namespace isoloss::cli
