#include "isoloss/reports/terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <sstream>

#include "isoloss/reports/causes.h"
#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

constexpr std::array kWorstFirst{Verdict::kFail, Verdict::kHang, Verdict::kError, Verdict::kPass,
                                 Verdict::kUnsupported};

std::string label(Verdict verdict, const TextStyle& style) {
  constexpr std::array kLabels{"pass ", "FAIL ", "HANG ", "ERROR", "n/a  "};
  constexpr std::array kColours{"32", "1;31", "1;31", "1;33", "2"};
  const auto index = static_cast<size_t>(verdict);
  return style.colour ? fmt::format("\x1b[{}m{}\x1b[0m", kColours.at(index), kLabels.at(index)) : kLabels.at(index);
}

size_t count(const Group& results, Verdict verdict) {
  return std::ranges::count(results, verdict, [](const Result* result) { return result->verdict; });
}

std::string indented(const std::string& text, int width) {
  std::istringstream lines(printable(text));
  std::string block;
  for (std::string line; std::getline(lines, line);) block += fmt::format("{:{}}{}\n", "", width, line);
  return block;
}

std::string property_line(const Result& result, const TextStyle& style) {
  std::string remark = result.verdict == Verdict::kPass && result.message.empty() ? counted(result.cases, "case")
                                                                                  : printable(result.message);
  if (result.discarded > 0 && !is_of_a_command(result.property))
    remark += fmt::format(", {} discarded", result.discarded);
  return fmt::format("  {} {:<{}} {}\n", label(result.verdict, style), printable(result.property),
                     is_of_a_command(result.property) ? 21 : 36, remark);
}

Verdict worst_of(const Group& results) {
  return *std::ranges::find_if(kWorstFirst, [&](Verdict verdict) { return count(results, verdict) > 0; });
}

std::string suite_line(const Group& suite, const TextStyle& style) {
  const Verdict worst = worst_of(suite);
  const std::string remark = worst == Verdict::kUnsupported ? printable(suite.front()->message) : totals(suite);
  return fmt::format("  {} {:<13} {}\n", label(worst, style), printable(suite_of(*suite.front())), remark);
}

std::string wrapped(const std::string& label, const std::string& text) {
  constexpr size_t kWidth = 118;
  std::string block;
  std::string line = label.empty() ? " " : fmt::format("  {:<6}", label);
  const size_t start = line.size();
  std::istringstream words(printable(text));
  for (std::string word; words >> word;) {
    if (line.size() > start && line.size() + word.size() + 1 > kWidth) {
      block += line + "\n";
      line.assign(start, ' ');
    }
    line += " " + word;
  }
  return block + line + "\n";
}

std::vector<std::string> distinct(const Group& group, const std::function<std::string(const Result&)>& key) {
  std::vector<std::string> keys;
  for (const Group& each : group_by(group, key)) keys.push_back(key(*each.front()));
  return keys;
}

std::string others_text(const Group& group, const TextStyle& style) {
  constexpr size_t kMostListed = 3;
  std::vector<std::string> parts;
  std::vector<std::string> properties = distinct(group, &Result::property);
  properties.erase(properties.begin());
  if (properties.size() > kMostListed && !style.verbose) {
    parts.push_back(fmt::format("{} more properties, in {}", properties.size(), listed(distinct(group, suite_of))));
  } else if (!properties.empty()) {
    parts.push_back(listed(properties));
  }
  const std::vector<std::string> variants = distinct(group, &Result::variant);
  if (variants.size() > 1) parts.push_back("under " + listed({variants.begin() + 1, variants.end()}));
  return parts.empty() ? "" : wrapped("Also:", fmt::format("{}", fmt::join(parts, "; ")));
}

std::string figure(const std::optional<double>& value, double unit, int decimals, const char* suffix) {
  return value ? fmt::format("{:.{}f}{}", *value / unit, decimals, suffix) : "";
}

}  // namespace

std::string cause_text(const Group& group, const TextStyle& style) {
  const Result& first = *group.front();
  std::string text =
      fmt::format("\n{} {}\n", label(first.verdict, style), printable(title_of(first) + "  " + first.property));
  if (first.counterexample) text += indented(first.counterexample->summary, 2);
  // An error has no case, and its message is prose.
  text += (first.counterexample ? indented(what_happened(group), 2) : wrapped("", what_happened(group))) +
          indented(first.details, 4);
  if (first.diagnosis) {
    text += indented(first.diagnosis->measurement, 2);
    for (const Cause& cause : first.diagnosis->causes) {
      text += wrapped("Cause:", cause.id + ". " + cause.explanation) + wrapped("Fix:", cause.fix);
    }
  }
  if (first.repro) text += indented(fmt::format("Repro: {} {}", shell_word(style.python), shell_word(*first.repro)), 2);
  return text + others_text(group, style);
}

std::string benchmarks_text(std::span<const Benchmark> rows) {
  std::string text;
  for (const Benchmark& row : rows) {
    if (&row == rows.data() || row.name != (&row - 1)->name) {
      text += fmt::format("\n{:<50}{:>6}{:>8}{:>9}{:>9}{:>11}{:>8}\n",
                          fmt::format("{} ({}, {})", row.name, row.device, counted(row.threads, "thread")), "noise",
                          "GB/s", "peak MB", "error", "speed/peer", "copies");
    }
    const std::string figures =
        fmt::format("{:>14}{:>6}{:>8}{:>9}{:>9}{:>11}{:>8}", figure(row.seconds, 1e-3, 2, " ms"),
                    figure(row.noise, 0.01, 0, "%"), figure(row.bytes_per_second, 1e9, 1, ""),
                    figure(row.peak_bytes, 1e6, 0, ""), row.error ? fmt::format("{:.1e}", *row.error) : "",
                    figure(row.ratio_to_best_peer, 1, 2, ""), figure(row.ratio_to_limit, 1, 2, ""));
    text += fmt::format("  {:<34}{}\n", row.contender, row.seconds ? figures : row.message);
  }
  return printable(text);
}

std::string note_text(const std::string& note) { return indented("note: " + note, 2); }

std::string subject_text(const SubjectInfo& subject, const TextStyle& style) {
  std::string text = fmt::format(fmt::runtime(style.colour ? "\x1b[1m{}\x1b[0m" : "{}"), printable(subject.name));
  if (!subject.versions.empty()) text += printable(fmt::format("  ({})", versions_text(subject)));
  text += "\n";
  for (const std::string& note : subject.notes) text += note_text(note);
  return text;
}

std::string verdicts_text(std::span<const Result> results, const TextStyle& style) {
  if (results.empty()) return "";
  const Result& first = results.front();
  std::string text;
  if (!first.reduction.empty()) {
    text = printable(
        fmt::format("  {}judged as {}\n", first.variant.empty() ? "" : first.variant + ", ", first.reduction));
  }
  if (style.verbose) {
    for (const Result& result : results) text += property_line(result, style);
  } else {
    for (const Group& suite : group_by(all_of(results), suite_of)) text += suite_line(suite, style);
  }
  return text;
}

std::string model_row(std::span<const Result> results, const TextStyle& style) {
  if (results.empty()) return "";
  const Result& worst = *std::ranges::find(results, worst_of(all_of(results)), &Result::verdict);
  const std::string& remark = worst.message;
  const std::string name = worst.variant.empty() ? worst.model : fmt::format("{} [{}]", worst.model, worst.variant);
  return fmt::format("  {} {}\n", label(worst.verdict, style),
                     printable(remark.empty() ? name : fmt::format("{:<48} {}", name, remark)));
}

std::string models_text(const Report& report) {
  Group worst;
  for (const Group& model : group_by(all_of(report.results), [](const Result& result) { return result.model; })) {
    worst.push_back(*std::ranges::find(model, worst_of(model), &Result::verdict));
  }
  return fmt::format("\n{}: {} (seed {})\n", counted(worst.size(), "architecture"), totals(worst), report.seed);
}

std::string closing_text(const Report& report, const TextStyle& style) {
  // A subject that could not be loaded has no versions, and has had its line already.
  const auto was_loaded = [&](const Result& result) {
    const auto subject = std::ranges::find(report.subjects, result.subject, &SubjectInfo::name);
    return subject == report.subjects.end() || !subject->versions.empty() || result.verdict != Verdict::kError;
  };
  if (std::ranges::none_of(report.results, was_loaded)) return "";
  std::string text;
  for (const Group& group : group_by_cause(report)) {
    if (was_loaded(*group.front()) && (!group.front()->known || style.verbose)) text += cause_text(group, style);
  }
  text += "\n";
  for (const SubjectInfo& subject : report.subjects) {
    if (subject.log) text += printable(fmt::format("Output of {}: {}\n", subject.name, *subject.log));
  }
  return text + totals(all_of(report.results)) + (style.shows_seed ? fmt::format(" (seed {})\n", report.seed) : "\n");
}

}  // namespace isoloss::reports
