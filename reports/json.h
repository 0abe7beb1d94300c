#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// The report in the format isoloss.report/1, which docs/reports.md describes.
std::string to_json(const Report& report);

// These throw InputError. `name` is for messages.
Report parse_report(std::string_view text, const std::string& name);
Report read_report(const std::filesystem::path& path);
// The field `benchmarks` of any object.
std::vector<Benchmark> parse_benchmarks(std::string_view text, const std::string& name);

}  // namespace isoloss::reports
