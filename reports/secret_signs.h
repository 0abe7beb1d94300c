#pragma once

#include <string_view>
#include <vector>

// What tells a secret from a setting: the name that it goes by, and the way that it is spelt. Either may suffice.
namespace isoloss::reports {

// Whether the name says that this value is one. MYSQL_PWD says so of any text. `label_key`, which may as well name a
// column, says so only of text that is more than a few words. A switch, a small number or a path never is.
bool is_named_secret(std::string_view name, std::string_view value);

// Whether a secret could go by this name, as by any that ends in KEY or TOKEN.
bool may_name_a_secret(std::string_view name);

// The parts of a text that a machine seems to have drawn, as it does keys and tokens.
std::vector<std::string_view> random_parts(std::string_view text);

// The drawn words of a text that start with the mark of a service's tokens, such as hf_ or ghp_.
std::vector<std::string_view> issued_tokens(std::string_view text);

// The user and password of each URL in a text.
std::vector<std::string_view> url_credentials(std::string_view text);

// Whether this is spelt like what variables commonly hold: a word or two, a number, a path or an address.
bool is_common_setting(std::string_view value);

// NAME=VALUE or NAME: VALUE in running text, such as a connection string or a printed dict. Either may be in quotes.
struct Assignment {
  std::string_view name;
  std::string_view value;
  bool is_data = false;  // it is written as programs print their values, and not as prose or code
};

std::vector<Assignment> assignments_in(std::string_view text);

}  // namespace isoloss::reports
