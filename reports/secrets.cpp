#include "isoloss/reports/secrets.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <sstream>

namespace isoloss::reports {
namespace {

// By whole words, so that TOKENIZERS_PARALLELISM and max_tokens are none. A tokenizer's pad_token is none either.
bool names_a_secret(std::string name) {
  static const std::set<std::string> kWords{"APIKEY", "AUTH",   "COOKIE", "CREDENTIAL", "CREDENTIALS", "KEY",
                                            "PASS",   "PASSWD", "PAT",    "SECRET",     "SECRETS",     "TOKEN"};
  for (char& letter : name) {
    const auto byte = static_cast<unsigned char>(letter);
    letter = std::isalnum(byte) != 0 ? static_cast<char>(std::toupper(byte)) : ' ';
  }
  if (name.ends_with("PAD TOKEN") || name.ends_with("EOS TOKEN") || name.ends_with("BOS TOKEN")) return false;
  std::istringstream words(name);
  for (std::string word; words >> word;) {
    if (kWords.contains(word) || word.ends_with("PASSWORD")) return true;
  }
  return false;
}

}  // namespace

Secrets::Secrets(const std::vector<std::string>& arguments) {
  for (char** variable = environ; *variable != nullptr; ++variable) consider(*variable);
  for (const std::string& argument : arguments) consider(argument.substr(argument.starts_with("--option=") ? 9 : 0));
  std::ranges::sort(values_, std::greater(), &std::string::size);
}

void Secrets::consider(const std::string& assignment) {
  // Hiding a value as short as "true" would garble every message.
  constexpr size_t kShortest = 6;
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) return;
  std::string value = assignment.substr(equals + 1);
  if (!names_a_secret(assignment.substr(0, equals))) {
    // The user and password in a URL, such as a proxy's.
    const size_t scheme = value.find("://");
    const size_t at = value.find_first_of("@/", scheme == std::string::npos ? scheme : scheme + 3);
    value = at != std::string::npos && value[at] == '@' ? value.substr(scheme + 3, at - scheme - 3) : "";
  }
  if (value.size() >= kShortest) values_.push_back(value);
}

void Secrets::hide(std::string& text) const {
  constexpr std::string_view kHidden = "[hidden]";
  for (const std::string& value : values_) {
    for (size_t at = text.find(value); at != std::string::npos; at = text.find(value, at + kHidden.size())) {
      text.replace(at, value.size(), kHidden);
    }
  }
}

void Secrets::hide(Result& result) const {
  for (std::string* text : {&result.message, &result.details, &result.script}) hide(*text);
}

void Secrets::hide(Report& report) const {
  for (Result& result : report.results) hide(result);
  for (std::string& word : report.command) hide(word);
  for (std::string& option : report.invocation.options) hide(option);
  for (Benchmark& row : report.benchmarks) hide(row.message);
  for (SubjectInfo& subject : report.subjects) {
    for (std::string& note : subject.notes) hide(note);
  }
}

}  // namespace isoloss::reports
