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

std::string totals(const Group& results) {
  std::vector<std::string> parts;
  for (const Verdict verdict : kWorstFirst) {
    if (const size_t n = count(results, verdict)) parts.push_back(fmt::format("{} {}", n, name_of(verdict)));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string suite_of(const Result& result) { return result.property.substr(0, result.property.find('/')); }

std::string indented(const std::string& text, int width) {
  std::istringstream lines(printable(text));
  std::string block;
  for (std::string line; std::getline(lines, line);) block += fmt::format("{:{}}{}\n", "", width, line);
  return block;
}

std::string property_line(const Result& result, const TextStyle& style) {
  std::string remark = result.verdict == Verdict::kPass ? counted(result.cases, "case") : printable(result.message);
  if (result.discarded > 0) remark += fmt::format(", {} discarded", result.discarded);
  return fmt::format("  {} {:<36} {}\n", label(result.verdict, style), result.property, remark);
}

Verdict worst_of(const Group& results) {
  return *std::ranges::find_if(kWorstFirst, [&](Verdict verdict) { return count(results, verdict) > 0; });
}

std::string suite_line(const Group& suite, const TextStyle& style) {
  const Verdict worst = worst_of(suite);
  const std::string remark = worst == Verdict::kUnsupported ? printable(suite.front()->message) : totals(suite);
  return fmt::format("  {} {:<13} {}\n", label(worst, style), suite_of(*suite.front()), remark);
}

std::string labelled(const std::string& label, const std::string& text) {
  constexpr size_t kWidth = 118;
  std::string block;
  std::string line = fmt::format("  {:<6}", label);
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
  return parts.empty() ? "" : labelled("Also:", fmt::format("{}", fmt::join(parts, "; ")));
}

std::string cause_text(const Group& group, const TextStyle& style) {
  const Result& first = *group.front();
  std::string text =
      fmt::format("\n{} {}\n", label(first.verdict, style), printable(title_of(first) + "  " + first.property));
  if (first.counterexample) text += indented(first.counterexample->summary, 2);
  text += indented(what_happened(group), 2) + indented(first.details, 4);
  if (first.diagnosis) {
    text += indented(first.diagnosis->measurement, 2);
    for (const Cause& cause : first.diagnosis->causes) {
      text += labelled("Cause:", cause.id + ". " + cause.explanation) + labelled("Fix:", cause.fix);
    }
  }
  if (first.repro) text += indented(fmt::format("Repro: {} {}", shell_word(style.python), shell_word(*first.repro)), 2);
  return text + others_text(group, style);
}

}  // namespace

std::string note_text(const std::string& note) { return indented("note: " + note, 2); }

std::string subject_text(const SubjectInfo& subject, const TextStyle& style) {
  std::vector<std::string> versions;
  for (const auto& [package, version] : subject.versions) versions.push_back(fmt::format("{} {}", package, version));
  std::string text = fmt::format(fmt::runtime(style.colour ? "\x1b[1m{}\x1b[0m" : "{}"), printable(subject.name));
  if (!versions.empty()) text += printable(fmt::format("  ({})", fmt::join(versions, ", ")));
  text += "\n";
  for (const std::string& note : subject.notes) text += note_text(note);
  return text;
}

std::string verdicts_text(std::span<const Result> results, const TextStyle& style) {
  if (results.empty()) return "";
  const Result& first = results.front();
  std::string text =
      fmt::format("  {}judged as {}\n", first.variant.empty() ? "" : printable(first.variant) + ", ", first.reduction);
  if (style.verbose) {
    for (const Result& result : results) text += property_line(result, style);
  } else {
    for (const Group& suite : group_by(all_of(results), suite_of)) text += suite_line(suite, style);
  }
  return text;
}

std::string model_row(std::span<const Result> results, const TextStyle& style) {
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
  std::string text;
  for (const Group& group : group_by_cause(report)) {
    // A subject that could not be loaded has no reduction, and has had its line already.
    if (is_finding(group.front()->verdict) || !group.front()->reduction.empty()) text += cause_text(group, style);
  }
  text += "\n";
  for (const SubjectInfo& subject : report.subjects) {
    if (subject.log) text += printable(fmt::format("Output of {}: {}\n", subject.name, *subject.log));
  }
  return text + fmt::format("{} (seed {})\n", totals(all_of(report.results)), report.seed);
}

}  // namespace isoloss::reports
