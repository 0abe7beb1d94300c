#include "isoloss/reports/terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <sstream>

#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

using Group = std::vector<const Result*>;

constexpr std::array kWorstFirst{Verdict::kFail, Verdict::kHang, Verdict::kError, Verdict::kPass,
                                 Verdict::kUnsupported};

std::string label(Verdict verdict, const TextStyle& style) {
  constexpr std::array kLabels{"pass ", "FAIL ", "HANG ", "ERROR", "n/a  "};
  constexpr std::array kColours{"32", "1;31", "1;31", "1;33", "2"};
  const auto index = static_cast<size_t>(verdict);
  return style.colour ? fmt::format("\x1b[{}m{}\x1b[0m", kColours.at(index), kLabels.at(index)) : kLabels.at(index);
}

// Groups keep the order in which their first members come.
std::vector<Group> group_by(const Group& results, const std::function<std::string(const Result&)>& key) {
  std::vector<Group> groups;
  std::map<std::string, size_t> places;
  for (const Result* result : results) {
    const auto [place, is_new] = places.emplace(key(*result), groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].push_back(result);
  }
  return groups;
}

Group all_of(std::span<const Result> results) {
  Group group;
  for (const Result& result : results) group.push_back(&result);
  return group;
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

std::string cause_of(const Result& result) {
  const std::string cause = result.counterexample ? result.counterexample->summary : result.message;
  return fmt::format("{}\n{}\n{}", result.subject, name_of(result.verdict), cause);
}

std::string wrapped(const std::string& start, const std::vector<std::string>& items) {
  constexpr size_t kWidth = 118;
  std::string text;
  std::string line = start;
  for (size_t i = 0; i < items.size(); ++i) {
    if (line.size() > start.size() && line.size() + items[i].size() + 2 > kWidth) {
      text += line + "\n";
      line.assign(start.size(), ' ');
    }
    line += " " + items[i] + (i + 1 < items.size() ? "," : "");
  }
  return text + line + "\n";
}

std::string cause_text(const Group& group, const TextStyle& style) {
  const Result& first = *group.front();
  const std::string variant = first.variant.empty() ? "" : fmt::format(" [{}]", first.variant);
  std::string text =
      fmt::format("\n{} {}  {}\n", label(first.verdict, style), printable(first.subject + variant), first.property);
  if (first.counterexample) text += indented(first.counterexample->summary, 2);
  text += indented(first.message, 2);
  if (group.size() > 1) {
    std::vector<std::string> others;
    for (size_t i = 1; i < group.size(); ++i) others.push_back(group[i]->property);
    text += wrapped("  Also: ", others);
  }
  return text + indented(first.details, 4);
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
  std::string remark = worst.message;
  if (worst.diagnosis && worst.diagnosis->fault) remark = fmt::format("{}: {}", *worst.diagnosis->fault, remark);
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
  const Group all = all_of(report.results);
  Group unexpected;
  // A subject that could not be loaded has no reduction, and has had its line already.
  std::ranges::copy_if(all, std::back_inserter(unexpected), [](const Result* result) {
    return is_finding(result->verdict) || (result->verdict == Verdict::kError && !result->reduction.empty());
  });
  std::string text;
  for (const Group& group : group_by(unexpected, cause_of)) text += cause_text(group, style);
  text += "\n";
  for (const SubjectInfo& subject : report.subjects) {
    if (subject.log) text += printable(fmt::format("Output of {}: {}\n", subject.name, *subject.log));
  }
  return text + fmt::format("{} (seed {})\n", totals(all), report.seed);
}

}  // namespace isoloss::reports
