#include "isoloss/conformance/commands/project_file.h"

#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <sstream>

#include "isoloss/reports/files.h"

namespace isoloss::commands {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostMebibytes = 8;
constexpr int kMostKeyParts = 64;

std::string as_typed(const toml::node& node, const Setting& setting) {
  if (node.is_string()) return *node.value<std::string>();
  if (node.is_integer()) return std::to_string(*node.value<int64_t>());
  if (node.is_floating_point()) return fmt::format("{}", *node.value<double>());
  if (node.is_boolean()) return *node.value<bool>() ? "true" : "false";
  throw reports::InputError(
      fmt::format("{}: {:.60} must be text, a number, true or false", setting.place, setting.key));
}

std::string as_json(const toml::node& node) {
  std::ostringstream text;
  text << toml::json_formatter(node, toml::format_flags::quote_dates_and_times);
  std::string json = text.str();
  std::erase(json, '\n');  // Those within texts are escaped.
  return json;
}

// Where the comment or the quoted text that starts here ends.
size_t end_of_text(std::string_view text, size_t start) {
  const char mark = text[start];
  if (mark == '#') return text.find('\n', start);
  const std::string quotes(text.substr(start).starts_with(std::string(3, mark)) ? 3 : 1, mark);
  size_t at = start + quotes.size();
  while (at < text.size() && !text.substr(at).starts_with(quotes)) at += mark == '"' && text[at] == '\\' ? 2 : 1;
  return quotes.size() == 1 ? at + 1 : text.find_first_not_of(mark, at);
}

// toml++ limits how deeply values nest, but it recurses for each part of a dotted key.
void limit_keys(std::string_view text, const std::string& file) {
  constexpr std::string_view kMarks = "#\"'.=,\n";
  int parts = 1;
  for (size_t at = 0; (at = text.find_first_of(kMarks, at)) != std::string_view::npos;) {
    if (text[at] == '#' || text[at] == '"' || text[at] == '\'') {
      at = end_of_text(text, at);
    } else if (text[at++] != '.') {
      parts = 1;
    } else if (++parts > kMostKeyParts) {
      throw reports::InputError(fmt::format("{}: line {}: a key has more parts than the limit of {}", file,
                                            1 + std::ranges::count(text.substr(0, at), '\n'), kMostKeyParts));
    }
  }
}

toml::table parse(const std::string& text, const std::string& file) {
  limit_keys(text, file);
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw reports::InputError(fmt::format("{}: line {}, column {}: {}", file, error.source().begin.line,
                                          error.source().begin.column, error.description()));
  }
}

}  // namespace

std::vector<fs::path> project_files() {
  std::vector<fs::path> files;
  std::error_code ignored;
  fs::path way;
  for (fs::path folder = fs::current_path(ignored);; folder = folder.parent_path(), way /= "..") {
    if (fs::is_regular_file(way / "pyproject.toml", ignored)) files.push_back(way / "pyproject.toml");
    if (!folder.has_relative_path()) return files;
  }
}

std::optional<std::vector<Setting>> read_settings(const fs::path& file, const std::string& command) {
  const std::string text = reports::read_text(file, kMostMebibytes);
  // A file that is not for us need not be one that we can read.
  if (text.find("isoloss") == std::string::npos) return {};
  const toml::table root = parse(text, file);
  const toml::node* const ours = root["tool"]["isoloss"].node();
  if (ours == nullptr) return {};
  const toml::node* const table = command.empty() ? ours : root["tool"]["isoloss"][command].node();
  const auto place_of = [&](const toml::node& node) {
    return fmt::format("{}: line {}", file.string(), node.source().begin.line);
  };
  if (!ours->is_table()) throw reports::InputError(place_of(*ours) + ": tool.isoloss must be a table");

  std::vector<Setting> settings;
  if (table == nullptr) return settings;
  if (!table->is_table())
    throw reports::InputError(place_of(*table) + ": tool.isoloss." + command + " must be a table");
  for (const auto& [key, node] : *table->as_table()) {
    if ((key == "watch" || key == "vary") && command.empty()) continue;
    if (key == "command" && !command.empty() && !node.is_array()) {
      throw reports::InputError(place_of(node) +
                                R"(: command must be a list of words, such as ["python", "train.py"])");
    }
    Setting& setting = settings.emplace_back(Setting{.key = std::string(key.str()), .place = place_of(node)});
    std::ranges::replace(setting.key, '_', '-');
    if (const toml::array* items = node.as_array()) {
      for (const toml::node& item : *items) setting.values.push_back(as_typed(item, setting));
    } else if (node.is_table() && setting.key == "options") {
      for (const auto& [name, item] : *node.as_table()) {
        setting.values.push_back(std::string(name.str()) + "=" +
                                 (item.is_value() ? as_typed(item, setting) : as_json(item)));
      }
    } else {
      setting.values.push_back(as_typed(node, setting));
    }
  }
  return settings;
}

std::vector<std::string> options_in(const fs::path& file) {
  if (std::error_code ignored; !fs::is_regular_file(file, ignored)) return {};
  for (const Setting& setting : read_settings(file).value_or(std::vector<Setting>())) {
    if (setting.key == "options" || setting.key == "option") return setting.values;
  }
  return {};
}

}  // namespace isoloss::commands
