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
  if (any([](const Result& result) { return is_finding(result.verdict); })) return kFinding;
  if (any([](const Result& result) { return result.verdict == Verdict::kError; })) return kNotChecked;
  return any([](const Result& result) { return result.verdict == Verdict::kPass; }) ? kNothingUnexpected : kNotChecked;
}

}  // namespace isoloss::reports
