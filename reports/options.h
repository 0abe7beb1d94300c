#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

// The structure of a subject's option. It is KEY=VALUE, and the value is JSON if it parses as such, or else text.
namespace isoloss::reports {

std::string key_of(const std::string& option);

// Each word of a user's command as an option: under the flag before it or within it, or else under no name.
std::vector<std::string> options_in_command(const std::vector<std::string>& command);

// A number or a text within an option.
struct OptionValue {
  std::vector<std::string> names;  // the option's key, and those of the objects on the way
  std::string text;
};

std::vector<OptionValue> values_of(const std::string& option);

// The option with each value for which `replace` gives a text replaced by that. If there is none, it stays as typed.
std::string with_values(const std::string& option,
                        const std::function<std::optional<std::string>(const OptionValue&)>& replace);

}  // namespace isoloss::reports
