// The formats that a report is written in, besides the text for a terminal.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// One page that needs no script and no other file.
std::string to_html(const Report& report);

// A test suite for each variant of a subject, and a test case for each property. Known failures are skipped ones.
std::string to_junit(const Report& report);

// The totals and each cause, as for a job summary.
std::string to_markdown(const Report& report);

// The whole repro script of a finding: a comment that says what it shows, and `result.script`. If the subject could not
// write one, the script holds the counterexample and runs `isoloss replay` on it.
std::string repro_script(const Result& result, const SubjectInfo& subject, const Invocation& invocation);

// Whether the result holds a script that runs without isoloss.
bool has_standalone_script(const Result& result);

// The report in the format isoloss.report/1, which docs/reports.md describes.
std::string to_json(const Report& report);

// These throw InputError. `name` is for messages.
Report parse_report(std::string_view text, const std::string& name);
Report read_report(const std::filesystem::path& path);
// The field `benchmarks` of any object.
std::vector<Benchmark> parse_benchmarks(std::string_view text, const std::string& name);

}  // namespace isoloss::reports
