#include "isoloss/conformance/commands/commands.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>

#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/reports/causes.h"
#include "isoloss/reports/diff.h"
#include "isoloss/reports/formats.h"
#include "isoloss/reports/terminal.h"

namespace isoloss::commands {
namespace {

void check_outputs(const Outputs& outputs, std::initializer_list<std::string> inputs) {
  ClaimedFiles files;
  for (const std::string& input : inputs) files.add_input(input, "a report to read");
  files.add_outputs(outputs);
}

}  // namespace

reports::ExitStatus run_diff(const std::string& old_file, const std::string& new_file, const Outputs& outputs) {
  check_outputs(outputs, {old_file, new_file});
  auto reading = std::async(std::launch::async, reports::read_report, new_file);
  const reports::Report before = reports::read_report(old_file);
  const std::vector<reports::Change> changes = reports::diff(before, reading.get());
  if (!outputs.takes_stdout()) fmt::print("{}", reports::diff_text(changes));
  if (!outputs.json.empty()) write_output(outputs.json, reports::diff_json(changes));
  if (!outputs.markdown.empty()) write_output(outputs.markdown, reports::diff_markdown(changes));
  return reports::exit_status(changes);
}

reports::ExitStatus run_render(const std::string& file, const Outputs& outputs, bool verbose) {
  check_outputs(outputs, {file});
  const reports::Report report = reports::read_report(file);
  outputs.write(report);
  if (outputs.takes_stdout()) return reports::kNothingUnexpected;
  const reports::TextStyle style{.verbose = verbose};
  const auto subject_of = [](const reports::Result& result) { return result.subject; };
  for (const reports::Group& subject : reports::group_by(reports::all_of(report.results), subject_of)) {
    const auto info = std::ranges::find(report.subjects, subject.front()->subject, &reports::SubjectInfo::name);
    fmt::print(
        "{}",
        subject_text(info == report.subjects.end() ? reports::SubjectInfo{subject.front()->subject} : *info, style));
    for (const reports::Group& variant : reports::group_by(subject, reports::title_of)) {
      std::vector<reports::Result> results;
      for (const reports::Result* result : variant) results.push_back(*result);
      fmt::print("{}",
                 variant.front()->model.empty() || verbose ? verdicts_text(results, style) : model_row(results, style));
    }
  }
  fmt::print("{}{}", reports::benchmarks_text(report.benchmarks), closing_text(report, style));
  return reports::kNothingUnexpected;
}

}  // namespace isoloss::commands
