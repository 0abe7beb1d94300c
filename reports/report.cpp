#include "isoloss/reports/report.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "isoloss/reports/words.h"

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

Symptom symptom_of(const Result& finding) { return finding.symptom.value_or(Symptom{name_of(finding.verdict)}); }

std::string symptom_text(const Symptom& symptom) {
  if (!symptom.size) return symptom.kind;
  if (!std::isfinite(*symptom.size)) return symptom.kind + " not finite";
  return symptom.kind + " off by " + percent(*symptom.size);
}

Growth growth(double was, double is, bool is_named) {
  constexpr double kShare = 0.05;
  constexpr double kFp32Noise = 1e-5;
  constexpr double kBf16Noise = 1e-2;
  if (!std::isfinite(was)) return std::isfinite(is) ? Growth::kSmaller : Growth::kSame;
  if (std::abs(is - was) <= kShare * std::abs(was) + (is_named ? kBf16Noise : kFp32Noise)) return Growth::kSame;
  return is < was ? Growth::kSmaller : Growth::kLarger;
}

}  // namespace isoloss::reports
