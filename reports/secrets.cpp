#include "isoloss/reports/secrets.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstring>
#include <filesystem>
#include <sstream>

#include "isoloss/reports/options.h"
#include "isoloss/reports/secret_signs.h"
#include "isoloss/reports/unescaped.h"

namespace isoloss::reports {
namespace {

using Text = std::string_view;

// Anything shorter turns up in any text by chance.
constexpr size_t kShortestWord = 4;
constexpr size_t kShortestNumber = 6;
// Of a value that nothing marks as a secret, and of the end of one that was cut off.
constexpr size_t kShortestUnnamed = 8;

bool names_a_file(const std::string& text) {
  std::error_code ignored;
  return std::filesystem::exists(text.substr(0, text.rfind(':')), ignored);
}

bool is_ordinary(Text text) { return is_common_setting(text) && random_parts(text).empty(); }

bool is_within_word(Text text, size_t at) {
  const auto is_of_word = [](unsigned char byte) { return std::isalnum(byte) != 0 || byte == '_'; };
  return at > 0 && at < text.size() && is_of_word(text[at - 1]) && is_of_word(text[at]);
}

template <class Visit>
void for_each_place(Text text, Text part, Visit visit) {
  for (size_t at = 0; at < text.size(); ++at) {
    const void* const found = ::memmem(text.data() + at, text.size() - at, part.data(), part.size());
    if (found == nullptr) return;
    at = static_cast<const char*>(found) - text.data();
    visit(at);
  }
}

}  // namespace

Secrets::Secrets(const std::vector<std::string>& options, const std::vector<std::string>& shown) {
  std::vector<std::string> known = shown;
  for (const std::string& option : options) {
    for (const OptionValue& value : values_of(option)) {
      if (add_named(value.names, value.text)) continue;
      const std::vector<Text> parts = names_a_file(value.text) ? std::vector<Text>() : random_parts(value.text);
      for (const Text part : parts) add(part);
      if (parts.empty()) known.push_back(value.text);
    }
  }
  const auto is_shown = [&](Text part) {
    return std::ranges::any_of(known, [&](Text text) { return text.find(part) != Text::npos; });
  };
  for (char** variable = environ; *variable != nullptr; ++variable) {
    for (const OptionValue& value : values_of(*variable)) {
      if (add_named(value.names, value.text) || is_shown(value.text)) continue;
      for (const Text part : random_parts(value.text)) {
        if (!is_shown(part)) add(part);
      }
      // A guess costs little here: no script or replay needs a variable.
      const bool is_suspect = may_name_a_secret(value.names.back()) && !value.text.starts_with('/');
      if (value.text.size() >= kShortestUnnamed && (is_suspect || !is_common_setting(value.text))) {
        secrets_.emplace(value.text, Match::kWholeWords);
      }
      if (value.text.size() >= kShortestNumber && value.names.size() == 1 && value.text.front() != '/') {
        by_name_.emplace(value.names.back(), value.text);
      }
    }
  }
  are_options_secret_ =
      std::ranges::any_of(options, [&](const std::string& each) { return stored_option(each) != each; });
}

void Secrets::add_settings(const std::string& text) {
  for (const OptionValue& value : values_of("settings=" + text)) add_named(value.names, value.text);
}

void Secrets::add(Text secret) {
  const bool is_number = secret.find_first_not_of("0123456789.") == Text::npos;
  if (secret.size() < (is_number ? kShortestNumber : kShortestWord)) return;
  const bool is_distinct = secret.size() > kShortestUnnamed && !is_ordinary(secret);
  secrets_[std::string(secret)] = is_distinct ? Match::kAnyLongPart : Match::kWholeWords;
}

// Adds what a name marks as a secret: the value, or else parts of it. Gives whether it is the value.
bool Secrets::add_named(const std::vector<std::string>& names, Text value) {
  const bool is_secret = std::ranges::any_of(names, [&](Text name) { return is_named_secret(name, value); });
  if (is_secret) {
    by_name_.emplace(names.back(), value);
    add(value);
    // A message may hold one line of it, or the key without what stands around it.
    std::istringstream lines{std::string(value)};
    for (std::string line; std::getline(lines >> std::ws, line);) add(line.substr(0, line.find_last_not_of(" \r") + 1));
    for (const Text part : random_parts(value)) add(part);
  }
  for (const Text credentials : url_credentials(value)) {
    add(credentials);
    for (const Unescaped& password : readings_of(credentials.substr(credentials.find(':') + 1))) add(password.text);
  }
  for (const Assignment& each : assignments_in(value)) {
    if (!is_named_secret(each.name, each.value)) continue;
    by_name_.emplace(each.name, each.value);
    add(each.value);
  }
  return is_secret;
}

// Of the known secrets, in one reading of a text.
std::vector<Secrets::Span> Secrets::occurrences(Text text) const {
  std::vector<Span> spans;
  for (const auto& [known, match] : secrets_) {
    const Text secret = known;
    if (match == Match::kWholeWords) {
      for_each_place(text, secret, [&](size_t at) {
        if (!is_within_word(text, at) && !is_within_word(text, at + secret.size())) {
          spans.push_back({at, at + secret.size()});
        }
      });
      continue;
    }
    // Long messages and logs are cut, and the cut may go through a secret.
    const auto note = [&](size_t start, size_t length) {
      if (length == secret.size() || !is_ordinary(text.substr(start, length))) spans.push_back({start, start + length});
    };
    for_each_place(text, secret.substr(0, kShortestUnnamed),
                   [&](size_t at) { note(at, std::ranges::mismatch(secret, text.substr(at)).in1 - secret.begin()); });
    for_each_place(text, secret.substr(secret.size() - kShortestUnnamed), [&](size_t at) {
      const Text head = text.substr(0, at + kShortestUnnamed);
      const size_t length =
          std::mismatch(secret.rbegin(), secret.rend(), head.rbegin(), head.rend()).first - secret.rbegin();
      note(head.size() - length, length);
    });
  }
  return spans;
}

// Also those that the text itself marks, which a subject may have read from a place that we do not know.
std::vector<Secrets::Span> Secrets::secrets_in(Text text) const {
  std::vector<Span> spans;
  for (const Unescaped& reading : readings_of(text)) {
    const Text plain = reading.text;
    std::vector<Span> found = occurrences(plain);
    const auto note = [&](Text part) {
      const size_t start = part.data() - plain.data();
      found.push_back({start, start + part.size()});
    };
    std::ranges::for_each(url_credentials(plain), note);
    std::ranges::for_each(issued_tokens(plain), note);
    for (const Assignment& each : assignments_in(plain)) {
      if (is_named_secret(each.name, each.value) && (each.is_data || !random_parts(each.value).empty()))
        note(each.value);
      const size_t start = each.value.data() - plain.data();
      for (auto [known, end] = by_name_.equal_range(each.name); known != end; ++known) {
        const size_t stop = start + known->second.size();
        if (plain.substr(start).starts_with(known->second) && !is_within_word(plain, stop))
          found.push_back({start, stop});
      }
    }
    for (const Span& span : found) spans.push_back({reading.origins[span.start], reading.origins[span.end]});
  }
  return spans;
}

void Secrets::hide(std::string& text) const {
  std::vector<Span> spans = secrets_in(text);
  std::ranges::sort(spans, {}, &Span::start);
  std::string safe;
  size_t done = 0;
  for (const Span& span : spans) {
    if (span.start >= done) safe.append(text, done, span.start - done).append(kHidden);
    done = std::max(done, span.end);
  }
  text = safe + text.substr(done);
}

// A script is our own code, the case and the options. An ordinary word in the first two is no secret.
bool Secrets::is_in_script(Text script) const {
  return are_options_secret_ || std::ranges::any_of(secrets_, [&](const auto& secret) {
           return secret.second == Match::kAnyLongPart && script.find(secret.first) != Text::npos;
         });
}

void Secrets::hide(Result& result) const {
  const bool is_wrong_value = result.counterexample && result.counterexample->expected && result.details.empty();
  if (!is_wrong_value) hide(result.message);
  hide(result.details);
  if (!result.script.empty() && is_in_script(result.script)) result.script.clear();
}

std::string Secrets::stored_option(const std::string& option) const {
  return with_values(option, [&](const OptionValue& value) {
    const auto marks = [&](Text name) { return is_named_secret(name, value.text); };
    const auto is_marked = [](const Assignment& each) { return is_named_secret(each.name, each.value); };
    const bool is_secret = std::ranges::any_of(value.names, marks) ||
                           std::ranges::any_of(assignments_in(value.text), is_marked) ||
                           (!names_a_file(value.text) && !secrets_in(value.text).empty());
    return is_secret ? std::optional(std::string(kHidden)) : std::nullopt;
  });
}

std::vector<std::string> Secrets::stored_command(std::vector<std::string> command,
                                                 const std::vector<std::string>& watched) const {
  if (command.size() > watched.size() && std::equal(watched.rbegin(), watched.rend(), command.rbegin())) {
    auto word = command.end() - std::ssize(watched);
    for (const std::string& option : options_in_command(watched)) {
      *word = stored_option(option).substr(option.size() - word->size());
      ++word;
    }
  }
  constexpr Text kJoined = "--option=";
  for (size_t i = 1; i < command.size(); ++i) {
    if (command[i - 1] == "--option") {
      command[i] = stored_option(command[i]);
    } else if (command[i].starts_with(kJoined)) {
      command[i] = std::string(kJoined) + stored_option(command[i].substr(kJoined.size()));
    }
  }
  return command;
}

}  // namespace isoloss::reports
