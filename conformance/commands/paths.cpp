#include "isoloss/conformance/commands/paths.h"

#include "isoloss/reports/options.h"

namespace isoloss::commands {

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

}  // namespace isoloss::commands
