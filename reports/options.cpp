#include "isoloss/reports/options.h"

#include <nlohmann/json.hpp>

namespace isoloss::reports {
namespace {

using Json = nlohmann::ordered_json;
using Replace = std::function<std::optional<std::string>(const OptionValue&)>;

// Walking a value recurses, so one that is nested very deeply counts as text. So does a bare number, whose digits must
// stay as they were typed.
Json parsed(const std::string& text) {
  constexpr int kMostDepth = 64;
  bool is_too_deep = false;
  const auto keeps = [&](int depth, Json::parse_event_t, const Json&) {
    is_too_deep = is_too_deep || depth > kMostDepth;
    return !is_too_deep;
  };
  Json json = Json::parse(text, keeps, /*allow_exceptions=*/false);
  if (is_too_deep || json.is_discarded() || json.is_number()) return text;
  return json;
}

bool replace_within(Json& json, std::vector<std::string>& names, const Replace& replace) {
  if (json.is_string() || json.is_number()) {
    const auto text = replace({names, json.is_string() ? json.get<std::string>() : json.dump()});
    if (text) json = *text;
    return text.has_value();
  }
  bool has_changed = false;
  for (auto item = json.begin(); json.is_structured() && item != json.end(); ++item) {
    if (json.is_object()) names.push_back(item.key());
    has_changed = replace_within(*item, names, replace) || has_changed;
    if (json.is_object()) names.pop_back();
  }
  return has_changed;
}

}  // namespace

std::string key_of(const std::string& option) { return option.substr(0, option.find('=')); }

std::vector<std::string> options_in_command(const std::vector<std::string>& command) {
  std::vector<std::string> options;
  std::string flag;
  for (const std::string& word : command) {
    const size_t sign = word.find_first_of("= :{");
    const bool has_name = sign != std::string::npos && word[sign] == '=' && (flag.empty() || word.starts_with('-'));
    options.push_back(has_name ? word : (word.starts_with('-') ? "" : flag) + "=" + word);
    flag = word.starts_with('-') && !has_name ? word : "";
  }
  return options;
}

std::vector<OptionValue> values_of(const std::string& option) {
  std::vector<OptionValue> values;
  with_values(option, [&](const OptionValue& value) {
    values.push_back(value);
    return std::nullopt;
  });
  return values;
}

std::string with_values(const std::string& option, const Replace& replace) {
  const std::string key = key_of(option);
  if (key == option) return option;
  Json json = parsed(option.substr(key.size() + 1));
  std::vector<std::string> names{key};
  if (!replace_within(json, names, replace)) return option;
  return key + "=" + (json.is_string() ? json.get<std::string>() : json.dump());
}

}  // namespace isoloss::reports
