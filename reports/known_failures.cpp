#include "isoloss/reports/known_failures.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <utility>

#include "isoloss/reports/input.h"
#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

// Each with its ending, which is LF, CRLF or CR.
std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size() - 1);
    lines.push_back(text.substr(0, end + (text.substr(end).starts_with("\r\n") ? 2 : 1)));
    text.remove_prefix(lines.back().size());
  }
  return lines;
}

// The bytes of the space that starts `text`, or 0. Editors and web pages also bring in the no-break space, and joined
// files a byte-order mark.
size_t space_at(std::string_view text) {
  if (text.starts_with("\xc2\xa0")) return 2;
  if (text.starts_with("\xef\xbb\xbf")) return 3;
  return std::isspace(static_cast<unsigned char>(text.front())) != 0 ? 1 : 0;
}

// As in a shell, without expansions or backslashes. Throws std::invalid_argument.
std::vector<std::string> words_of(std::string_view line) {
  std::vector<std::string> words;
  for (bool in_word = false; !line.empty();) {
    if (const size_t space = space_at(line)) {
      in_word = false;
      line.remove_prefix(space);
      continue;
    }
    if (!in_word && line.front() == '#') break;
    if (!std::exchange(in_word, true)) words.emplace_back();
    const bool is_quoted = line.front() == '"' || line.front() == '\'';
    const size_t end = is_quoted ? line.find(line.front(), 1) : 0;
    if (end == std::string_view::npos) throw std::invalid_argument("a quote is not closed");
    words.back() += is_quoted ? line.substr(1, end - 1) : line.substr(0, 1);
    line.remove_prefix(end + 1);
  }
  return words;
}

KnownFailure entry_of(const std::vector<std::string>& words) {
  if (words.size() < 2 || words[1].find_first_of("/*") == std::string::npos) {
    throw std::invalid_argument("write SUBJECT PROPERTY [FAULT...], as in `hf-trainer accumulation/* mean-of-means`");
  }
  KnownFailure entry{.subject = words[0], .property = words[1]};
  for (size_t i = 2; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (word.starts_with("variant=") || word.starts_with("model=")) {
      (word.front() == 'v' ? entry.variant : entry.model) = word.substr(word.find('=') + 1);
    } else if (!word.empty() && word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos) {
      entry.faults.push_back(word);
    } else {
      throw std::invalid_argument(
          fmt::format("'{:.40}' is no fault id, variant=PATTERN or model=PATTERN; a comment starts with #", word));
    }
  }
  return entry;
}

bool is_about(const KnownFailure& entry, const Result& result) {
  return matches(entry.property, result.property) && matches(entry.subject, result.subject) &&
         matches(entry.variant, result.variant) && matches(entry.model, result.model);
}

std::vector<std::string> causes_of(const Result& result) {
  std::vector<std::string> faults = faults_of(result);
  if (faults.empty()) faults.emplace_back(kUnnamed);
  return faults;
}

bool allows_cause(const KnownFailure& entry, const Result& result) {
  const auto is_listed = [&](const std::string& fault) { return std::ranges::count(entry.faults, fault) > 0; };
  return entry.faults.empty() || std::ranges::all_of(causes_of(result), is_listed);
}

// A pattern for just this text, as far as one line can spell it.
std::string word_for(const std::string& text) {
  std::string word = "'";
  for (const char letter : text) {
    word += letter == '\''                                          ? "'\"'\"'"
            : std::iscntrl(static_cast<unsigned char>(letter)) != 0 ? "?"
                                                                    : std::string{letter};
  }
  return shell_word(text) == text ? text : word + "'";
}

}  // namespace

bool matches(std::string_view pattern, std::string_view text) {
  size_t star = std::string_view::npos;
  size_t resume = 0;
  size_t at = 0;
  for (size_t i = 0; i < text.size();) {
    if (at < pattern.size() && pattern[at] == '*') {
      star = at++;
      resume = i;
    } else if (at < pattern.size() && (pattern[at] == '?' || pattern[at] == text[i])) {
      ++at;
      ++i;
    } else if (star == std::string_view::npos) {
      return false;
    } else {
      at = star + 1;
      i = ++resume;
    }
  }
  return pattern.find_first_not_of('*', at) == std::string_view::npos;
}

std::vector<KnownFailure> parse_known_failures(std::string_view text, const std::string& name) {
  std::vector<KnownFailure> entries;
  int number = 0;
  for (const std::string_view line : lines_of(text)) {
    ++number;
    try {
      if (line.find('\0') != std::string_view::npos) throw std::invalid_argument("this is not a text file");
      const std::vector<std::string> words = words_of(line);
      if (!words.empty()) entries.emplace_back(entry_of(words)).line = number;
    } catch (const std::invalid_argument& error) {
      throw InputError(fmt::format("{}: line {}: {}", name, number, error.what()));
    }
  }
  return entries;
}

std::vector<StaleEntry> apply_known_failures(const std::vector<KnownFailure>& entries, Report& report,
                                             const std::function<bool(const KnownFailure&)>& is_left_out) {
  std::vector<StaleEntry> stale;
  for (const KnownFailure& entry : entries) {
    bool stands = report.partial;
    std::set<Verdict> verdicts;
    for (Result& result : report.results) {
      if (!is_about(entry, result)) continue;
      verdicts.insert(is_finding(result.verdict) ? Verdict::kFail : result.verdict);
      if (is_finding(result.verdict) && allows_cause(entry, result)) stands = result.known = true;
    }
    // An error says nothing either way, and has an exit status of its own.
    if (stands || verdicts.contains(Verdict::kError) || is_left_out(entry)) continue;
    const char* const problem = verdicts.contains(Verdict::kFail)   ? "now fails for another cause"
                                : verdicts.contains(Verdict::kPass) ? "now passes"
                                : verdicts.empty()                  ? "matches nothing"
                                                                    : "is no longer exercised";
    stale.push_back({entry.line, fmt::format("line {}: {} {} {}", entry.line, entry.subject, entry.property, problem)});
  }
  return stale;
}

std::string updated_known_failures(std::string_view text, const std::vector<StaleEntry>& stale, const Report& report) {
  const char* const ending = text.find("\r\n") == std::string_view::npos ? "\n" : "\r\n";
  std::string updated = text.empty() ? "# SUBJECT PROPERTY [FAULT...] [variant=PATTERN] [model=PATTERN]\n" : "";
  int number = 0;
  for (const std::string_view line : lines_of(text)) {
    if (std::ranges::count(stale, ++number, &StaleEntry::line) == 0) updated += line;
  }
  if (!updated.empty() && !updated.ends_with('\n') && !updated.ends_with('\r')) updated += ending;
  for (const Result& result : report.results) {
    if (!is_finding(result.verdict) || result.known) continue;
    updated +=
        fmt::format("{} {} {}", word_for(result.subject), word_for(result.property), fmt::join(causes_of(result), " "));
    if (!result.variant.empty()) updated += " variant=" + word_for(result.variant);
    if (!result.model.empty()) updated += " model=" + word_for(result.model);
    updated += ending;
  }
  return updated;
}

}  // namespace isoloss::reports
