#include "isoloss/reports/known_failures.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "isoloss/reports/files.h"
#include "isoloss/reports/report.h"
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

// As in a shell, without expansions or backslashes. Leaves the comment in `line`. Throws std::invalid_argument.
std::vector<std::string> take_words(std::string_view& line) {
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

double size_of(const std::string& text) {
  double size = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
  if (error != std::errc() || end != text.data() + text.size() || size < 0) {
    throw std::invalid_argument(fmt::format("size must be a number such as 0.25, nan or *, but is '{:.40}'", text));
  }
  return size;
}

KnownFailure entry_of(const std::vector<std::string>& words) {
  if (words.size() < 2 || words[1].find_first_of("/*") == std::string::npos) {
    throw std::invalid_argument("write SUBJECT PROPERTY FAULT..., as in `hf-trainer accumulation/* mean-of-means`");
  }
  KnownFailure entry{.subject = words[0], .property = words[1]};
  for (size_t i = 2; i < words.size(); ++i) {
    const std::string& word = words[i];
    const std::string value = word.substr(word.find('=') + 1);
    if (word.starts_with("variant=")) {
      entry.variant = value;
    } else if (word.starts_with("model=")) {
      entry.model = value;
    } else if (word.starts_with("kind=")) {
      entry.kind = value;
    } else if (word == "size=*") {
      entry.takes_any_size = true;
    } else if (word.starts_with("size=")) {
      entry.size = size_of(value);
    } else if (!word.empty() && word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos) {
      entry.faults.push_back(word);
    } else {
      throw std::invalid_argument(
          fmt::format("'{:.40}' is no fault id, kind=, size=, variant= or model=; a comment starts with #", word));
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

// Why an entry does not cover a finding that it is about. A fault's id says which failure is meant. Without one, only
// the whole symptom does.
std::optional<std::string> mismatch(const KnownFailure& entry, const Result& finding) {
  const auto is_listed = [&](const std::string& fault) { return std::ranges::count(entry.faults, fault) > 0; };
  if (!entry.faults.empty() && !std::ranges::all_of(causes_of(finding), is_listed))
    return "now fails for another cause";

  const bool is_named = !entry.faults.empty() && !faults_of(finding).empty();
  const Symptom symptom = symptom_of(finding);
  std::string differs = "now fails in another way: " + symptom_text(symptom);
  if (entry.kind && !matches(*entry.kind, symptom.kind)) return differs;
  if (entry.size && (symptom.size ? growth(*entry.size, *symptom.size, is_named) != Growth::kSame : !is_named)) {
    return differs;
  }
  const bool is_whole = entry.kind && (entry.size || entry.takes_any_size || !symptom.size);
  if (!is_named && !is_whole) return "does not say which failure it expects";
  return std::nullopt;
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

std::string line_for(const Result& finding) {
  const Symptom symptom = symptom_of(finding);
  std::string line = fmt::format("{} {} {} kind={}", word_for(finding.subject), word_for(finding.property),
                                 fmt::join(causes_of(finding), " "), word_for(symptom.kind));
  if (symptom.size) line += std::isfinite(*symptom.size) ? fmt::format(" size={:.3g}", *symptom.size) : " size=nan";
  if (!finding.variant.empty()) line += " variant=" + word_for(finding.variant);
  if (!finding.model.empty()) line += " model=" + word_for(finding.model);
  return line;
}

}  // namespace

bool matches(std::string_view pattern, std::string_view text) {
  // Only * and ? are wildcards, since a subject's path may hold brackets.
  std::string escaped;
  for (const char letter : pattern) escaped += letter == '[' ? "[[]" : std::string(1, letter);
  return ::fnmatch(escaped.c_str(), std::string(text).c_str(), FNM_NOESCAPE) == 0;
}

std::vector<KnownFailure> parse_known_failures(std::string_view text, const std::string& name) {
  std::vector<KnownFailure> entries;
  int number = 0;
  for (std::string_view line : lines_of(text)) {
    ++number;
    try {
      if (line.find('\0') != std::string_view::npos) throw std::invalid_argument("this is not a text file");
      const std::vector<std::string> words = take_words(line);
      if (words.empty()) continue;
      KnownFailure& entry = entries.emplace_back(entry_of(words));
      entry.line = number;
      entry.comment = line.substr(0, line.find_first_of("\r\n"));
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
    std::optional<std::string> problem;
    for (Result& result : report.results) {
      if (!is_about(entry, result)) continue;
      verdicts.insert(result.verdict);
      if (!is_finding(result.verdict)) continue;
      problem = mismatch(entry, result);
      if (!problem) stands = result.known = true;
    }
    // An error says nothing either way, and has an exit status of its own.
    if (stands || verdicts.contains(Verdict::kError) || is_left_out(entry)) continue;
    const std::string why = problem.value_or(verdicts.contains(Verdict::kPass) ? "now passes"
                                             : verdicts.empty()                ? "matches nothing"
                                                                               : "is no longer exercised");
    stale.push_back({entry, fmt::format("line {}: {} {} {}", entry.line, entry.subject, entry.property, why)});
  }
  return stale;
}

std::string updated_known_failures(std::string_view text, const std::vector<StaleEntry>& stale, const Report& report) {
  const char* const ending = text.find("\r\n") == std::string_view::npos ? "\n" : "\r\n";
  std::map<int, std::string> replacements;  // by line
  for (const StaleEntry& each : stale) replacements[each.entry.line];
  std::string appended;
  for (const Result& result : report.results) {
    if (!is_finding(result.verdict) || result.known) continue;
    const auto old = std::ranges::find_if(stale, [&](const StaleEntry& each) { return is_about(each.entry, result); });
    const bool has_comment = old != stale.end() && !old->entry.comment.empty();
    (old == stale.end() ? appended : replacements[old->entry.line]) +=
        line_for(result) + (has_comment ? "  " + old->entry.comment : "") + ending;
  }

  std::string updated =
      text.empty() ? "# SUBJECT PROPERTY FAULT... [kind=PATTERN] [size=N] [variant=PATTERN] [model=PATTERN]\n" : "";
  int number = 0;
  for (const std::string_view line : lines_of(text)) {
    const auto replacement = replacements.find(++number);
    updated += replacement == replacements.end() ? line : replacement->second;
  }
  if (!updated.empty() && !updated.ends_with('\n') && !updated.ends_with('\r')) updated += ending;
  return updated + appended;
}

}  // namespace isoloss::reports
