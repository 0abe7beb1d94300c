#include "isoloss/reports/secret_signs.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <initializer_list>
#include <string>

namespace isoloss::reports {
namespace {

using Text = std::string_view;
using Words = std::initializer_list<Text>;

bool is_digit(unsigned char byte) { return std::isdigit(byte) != 0; }
bool is_letter(unsigned char byte) { return std::isalpha(byte) != 0; }
bool is_upper(unsigned char byte) { return std::isupper(byte) != 0; }
bool is_lower(unsigned char byte) { return std::islower(byte) != 0; }
bool is_alnum(unsigned char byte) { return std::isalnum(byte) != 0; }
bool has_only(Text text, Text letters) { return text.find_first_not_of(letters) == Text::npos; }
bool is_among(Text word, Words words) { return std::ranges::count(words, word) > 0; }

std::string lowered(Text text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

// The longest stretches of the letters that `keeps` accepts.
template <class Keeps>
std::vector<Text> stretches(Text text, Keeps keeps) {
  std::vector<Text> found;
  for (const auto* start = text.begin(); (start = std::find_if(start, text.end(), keeps)) != text.end();) {
    const auto* const end = std::find_if_not(start, text.end(), keeps);
    found.emplace_back(start, end);
    start = end;
  }
  return found;
}

std::vector<Text> split(Text text, Text separators) {
  return stretches(text, [&](char letter) { return separators.find(letter) == Text::npos; });
}

// "GPT2LMHead_size" has GPT, 2, LM, Head and size.
std::vector<Text> words_of(Text text) {
  std::vector<Text> words;
  for (const Text run : stretches(text, is_alnum)) {
    size_t start = 0;
    for (size_t i = 1; i <= run.size(); ++i) {
      const bool goes_on =
          i < run.size() && is_digit(run[i]) == is_digit(run[i - 1]) &&
          !(is_upper(run[i]) && (is_lower(run[i - 1]) || (i + 1 < run.size() && is_lower(run[i + 1]))));
      if (goes_on) continue;
      words.push_back(run.substr(start, i - start));
      start = i;
    }
  }
  return words;
}

enum class Hint : uint8_t { kNone, kMention, kMaybe, kSurely };

// The last word of a name says what the value is. An earlier one only says what it has to do with.
Hint hint_of(Text name) {
  std::vector<std::string> words;
  for (const Text word : words_of(name)) {
    if (!is_digit(word.front())) words.push_back(lowered(word));
  }
  Hint hint = Hint::kNone;
  for (size_t i = 0; i < words.size(); ++i) {
    Text word = words[i];
    const bool is_plural = word.ends_with('s') && !word.ends_with("ss");
    word.remove_suffix(is_plural ? 1 : 0);
    const Text before = i > 0 ? words[i - 1] : Text();
    const auto ends_with = [&](Words ends) {
      return std::ranges::any_of(ends, [&](Text end) { return word.ends_with(end); });
    };
    const bool is_password = ends_with({"password", "passwd", "passphrase", "passcode", "secret"});
    const bool is_of_text = is_plural || is_among(before, {"bos", "cls", "eos", "mask", "pad", "sep", "unk", "end",
                                                           "start", "stop", "max", "min", "num", "per", "next"});
    const bool is_credential =
        is_password || ends_with({"apikey", "authorization", "cookie", "credential", "pwd"}) ||
        (word.ends_with("pass") && word != "bypass" && !is_among(before, {"backward", "forward"})) ||
        is_among(word, {"auth", "cred", "pat", "pin", "pw"}) || (word.ends_with("token") && !is_of_text) ||
        (word == "key" && is_among(before, {"access", "api", "app", "auth", "client", "encryption", "license", "master",
                                            "private", "secret", "signing", "ssh"}));
    const bool describes = is_among(words.back(), {"dir", "field", "file", "id", "length", "name", "path", "type"});
    if ((is_credential && i + 1 == words.size()) || (is_password && !describes)) return Hint::kSurely;
    if (is_credential || ends_with({"key", "token"})) hint = i + 1 == words.size() ? Hint::kMaybe : Hint::kMention;
  }
  return hint;
}

bool is_number(Text value) { return has_only(value, "0123456789.+- e") && std::ranges::any_of(value, is_digit); }

bool is_path(Text value) {
  std::error_code ignored;
  const Text top = value.substr(0, value.find_first_of("/:", 1));
  return top.size() > 1 && top.front() == '/' && std::filesystem::is_directory(top, ignored);
}

// Such as "loss", "Linux", "bf16" or "256color".
bool is_plain_word(Text run) {
  constexpr size_t kLongest = 14;
  const std::vector<Text> words = words_of(run);
  const bool is_numbered = std::ranges::any_of(run, is_digit) && std::ranges::any_of(run, is_letter);
  if (is_numbered) return words.size() == 2 && (std::ranges::count_if(run, is_letter) <= 5 || run == "bfloat16");
  return std::ranges::all_of(words, [](Text word) { return word.size() <= kLongest; });
}

bool is_few_words(Text value, size_t most) {
  const std::vector<Text> runs = split(value, "-_./ ");
  return runs.size() <= most &&
         std::ranges::all_of(runs, [](Text run) { return std::ranges::all_of(run, is_alnum) && is_plain_word(run); });
}

bool is_consonant(char letter) { return Text("aeiouyAEIOUY").find(letter) == Text::npos; }

// People write words, which are not very long, and have vowels.
bool is_sayable(Text word, size_t most_consonants) {
  return word.size() <= 20 && std::ranges::all_of(stretches(word, is_consonant), [&](Text consonants) {
           return consonants.size() <= most_consonants;
         });
}

// Of the letters and digits of a text, the share that is in words of some length. Hex digits spell none.
double share_in_words(Text text) {
  size_t in_words = 0;
  for (const Text word : words_of(text)) {
    const bool has_vowels = 4 * std::ranges::count_if(word, is_consonant) <= 3 * std::ssize(word) + 1;
    if (word.size() >= 4 && is_lower(word.back()) && has_vowels && is_sayable(word, 3) && !has_only(word, "abcdef"))
      in_words += word.size();
  }
  return static_cast<double>(in_words) / static_cast<double>(std::ranges::count_if(text, is_alnum));
}

// A drawn run of letters and digits has a part that is no word, or falls into many short ones.
bool is_random(Text run) {
  if (run.size() < 8 || share_in_words(run) > 0.7) return false;
  const std::vector<Text> words = words_of(run);
  size_t turns = 0;
  for (size_t i = 1; i < run.size(); ++i) turns += is_digit(run[i]) != is_digit(run[i - 1]) ? 1 : 0;
  const auto is_no_word = [](Text word) { return is_digit(word.front()) ? word.size() > 14 : !is_sayable(word, 5); };
  if (std::ranges::any_of(words, is_no_word)) return true;
  const double mean_length = static_cast<double>(run.size()) / static_cast<double>(words.size());
  if (run.size() < 16) return turns > 3 || mean_length < 2.2;
  return turns > 2 || mean_length < (run.size() < 20 ? 3 : 3.6) || share_in_words(run) < 0.4;
}

// Punctuation may cut a drawn text into runs that are too short to tell.
bool is_random_as_a_whole(Text word) {
  const auto has = [&](bool (*is_of_kind)(unsigned char)) { return std::ranges::any_of(word, is_of_kind); };
  const bool is_numbered = has(is_digit) && has(is_letter);
  if (is_numbered && word.size() >= 20 && has_only(word, "0123456789abcdefABCDEF-")) return true;
  if (is_numbered && word.size() >= 8 && word.find_first_of("!#$^&") != Text::npos) return true;
  const bool has_few_marks = 5 * std::ranges::count_if(word, is_alnum) > 4 * std::ssize(word);
  return word.size() >= 16 && has_few_marks && has(is_upper) && has(is_lower) &&
         share_in_words(word) < (word.size() < 32 ? 0.2 : 0.35);
}

}  // namespace

bool is_named_secret(std::string_view name, std::string_view value) {
  const Hint hint = hint_of(name);
  if (hint == Hint::kNone || value.empty() || is_path(value)) return false;
  if (is_among(lowered(value), {"true", "false", "yes", "no", "on", "off", "none", "null", "auto"})) return false;
  if (is_number(value)) return value.size() >= (hint == Hint::kSurely ? 3 : 10);
  // A tokenizer's, such as <pad> or [CLS].
  if ((value.front() == '<' && value.back() == '>') || (value.front() == '[' && value.back() == ']')) {
    if (lowered(name).find("token") != std::string::npos && random_parts(value).empty()) return false;
  }
  return hint == Hint::kSurely || !is_few_words(value, value.find_first_of("- ") == Text::npos ? 4 : 2);
}

bool may_name_a_secret(std::string_view name) { return hint_of(name) >= Hint::kMaybe; }

std::vector<std::string_view> random_parts(std::string_view text) {
  std::vector<Text> parts;
  for (const Text word : split(text, " \t\r\n=,;:\"'")) {
    if (is_path(word)) continue;
    const size_t before = parts.size();
    std::ranges::copy_if(stretches(word, is_alnum), std::back_inserter(parts), is_random);
    if (parts.size() > before || is_random_as_a_whole(word)) parts.push_back(word);
  }
  return parts;
}

std::vector<std::string_view> issued_tokens(std::string_view text) {
  constexpr size_t kShortest = 20;
  const Words marks{"hf_",   "ghp_",  "gho_",  "ghs_", "ghu_", "github_pat_", "glpat-", "sk-",
                    "xoxb-", "xoxp-", "pypi-", "AKIA", "ASIA", "AIza",        "eyJ"};
  std::vector<Text> tokens =
      stretches(text, [](char letter) { return is_alnum(letter) || Text("-_.").find(letter) != Text::npos; });
  std::erase_if(tokens, [&](Text word) {
    const auto is_marked = [&](Text mark) { return word.starts_with(mark); };
    return word.size() < kShortest || std::ranges::none_of(marks, is_marked) || random_parts(word).empty();
  });
  return tokens;
}

std::vector<std::string_view> url_credentials(std::string_view text) {
  constexpr size_t kLongest = 1000;
  std::vector<Text> found;
  for (size_t at = text.find("://"); at != Text::npos; at = text.find("://", at + 3)) {
    Text authority = text.substr(at + 3, kLongest);
    authority = authority.substr(0, authority.find_first_of("/ \t\r\n\""));
    const size_t end = authority.rfind('@');
    if (end != Text::npos && end > 0 && authority.substr(0, end) != "git") found.push_back(authority.substr(0, end));
  }
  return found;
}

bool is_common_setting(std::string_view value) {
  constexpr size_t kShortestPhrase = 16;
  if (is_path(value) || value.find("://") != Text::npos) return true;
  return std::ranges::all_of(split(value, ":=,;/"), [](Text part) {
    return is_number(part) || is_few_words(part, part.size() < kShortestPhrase ? part.size() : 2);
  });
}

std::vector<Assignment> assignments_in(std::string_view text) {
  constexpr size_t kLongestName = 100;
  constexpr size_t kLongestValue = 1000;
  const auto is_quote = [](char letter) { return letter == '"' || letter == '\''; };
  std::vector<Assignment> found;
  for (size_t at = text.find_first_of(":="); at != Text::npos; at = text.find_first_of(":=", at + 1)) {
    const bool is_name_quoted = at > 0 && is_quote(text[at - 1]);
    const size_t end = is_name_quoted ? at - 1 : at;
    size_t start = end;
    while (start > 0 && end - start < kLongestName &&
           (is_alnum(text[start - 1]) || text[start - 1] == '_' || text[start - 1] == '-')) {
      --start;
    }
    const Text name = text.substr(start, end - start);
    if (!std::ranges::any_of(name, is_letter)) continue;

    Text value = text.substr(at + 1, kLongestValue);
    for (const Text lead : {" ", "Bearer ", "Basic "}) {
      if (value.starts_with(lead) && (text[at] == ':' || lead != " ")) value.remove_prefix(lead.size());
    }
    const bool is_value_quoted = !value.empty() && is_quote(value.front());
    if (is_value_quoted) {
      size_t close = 1;
      while (close < value.size() && value[close] != value.front() && value[close] != '\n') {
        close += value[close] == '\\' ? 2 : 1;
      }
      value = value.substr(1, close - 1);
    } else {
      value = value.substr(0, value.find_first_of(" \t\r\n;&\"'"));
    }
    const bool is_variable = text[at] == '=' && std::ranges::none_of(name, is_lower);
    found.push_back({name, value, is_variable || (is_value_quoted && (is_name_quoted || text[at] == '='))});
  }
  return found;
}

}  // namespace isoloss::reports
