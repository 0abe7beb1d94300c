#include "config.h"

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <filesystem>

#include "isoloss/reports/input.h"

namespace isoloss::cli {
namespace {

constexpr size_t kMostMebibytes = 8;

std::string as_typed(const toml::node& node, const Setting& setting) {
  if (node.is_string()) return *node.value<std::string>();
  if (node.is_integer()) return std::to_string(*node.value<int64_t>());
  if (node.is_floating_point()) return fmt::format("{}", *node.value<double>());
  if (node.is_boolean()) return *node.value<bool>() ? "true" : "false";
  throw reports::InputError(fmt::format("{}: {} must be text, a number, true or false", setting.place, setting.key));
}

toml::table parse(const std::string& text, const std::string& file) {
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw reports::InputError(fmt::format("{}: line {}, column {}: {}", file, error.source().begin.line,
                                          error.source().begin.column, error.description()));
  }
}

}  // namespace

std::vector<Setting> read_settings(const std::string& file) {
  if (!std::filesystem::exists(file)) return {};
  const std::string text = reports::read_text(file, kMostMebibytes);
  // A file that is not for us need not be one that we can read.
  if (text.find("isoloss") == std::string::npos) return {};
  const toml::table root = parse(text, file);
  const toml::node* const ours = root["tool"]["isoloss"].node();
  if (ours == nullptr) return {};
  const auto place_of = [&](const toml::node& node) {
    return fmt::format("{}: line {}", file, node.source().begin.line);
  };
  if (!ours->is_table()) throw reports::InputError(place_of(*ours) + ": tool.isoloss must be a table");

  std::vector<Setting> settings;
  for (const auto& [key, node] : *ours->as_table()) {
    Setting& setting = settings.emplace_back(Setting{.key = std::string(key.str()), .place = place_of(node)});
    std::ranges::replace(setting.key, '_', '-');
    if (const toml::array* items = node.as_array()) {
      for (const toml::node& item : *items) setting.values.push_back(as_typed(item, setting));
    } else if (node.is_table() && setting.key == "options") {
      for (const auto& [name, item] : *node.as_table()) {
        setting.values.push_back(std::string(name.str()) + "=" + as_typed(item, setting));
      }
    } else {
      setting.values.push_back(as_typed(node, setting));
    }
  }
  return settings;
}

}  // namespace isoloss::cli
