#include "isoloss/reports/report.h"

#include <algorithm>
#include <array>

namespace isoloss::reports {

const char* name_of(Verdict verdict) {
  constexpr std::array kNames{"pass", "fail", "hang", "error", "unsupported"};
  return kNames.at(static_cast<size_t>(verdict));
}

std::vector<std::string> faults_of(const Result& result) {
  std::vector<std::string> ids;
  if (result.diagnosis) std::ranges::transform(result.diagnosis->causes, std::back_inserter(ids), &Cause::id);
  return ids;
}

ExitStatus exit_status(const Report& report) {
  const auto any = [&](auto predicate) { return std::ranges::any_of(report.results, predicate); };
  const auto is_wrong = [](const Benchmark& row) { return row.role == "ours" && !row.correct; };
  if (any([](const Result& result) { return is_finding(result.verdict) && !result.known; }) ||
      !report.stale_known_failures.empty() || std::ranges::any_of(report.benchmarks, is_wrong)) {
    return kFinding;
  }
  if (report.partial || any([](const Result& result) { return result.verdict == Verdict::kError; })) return kNotChecked;
  const bool is_exercised = any([](const Result& result) { return result.verdict != Verdict::kUnsupported; });
  return is_exercised || !report.benchmarks.empty() ? kNothingUnexpected : kNotChecked;
}

}  // namespace isoloss::reports
