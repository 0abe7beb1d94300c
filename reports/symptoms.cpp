#include "isoloss/reports/symptoms.h"

#include <fmt/format.h>

#include <cmath>

namespace isoloss::reports {

Symptom symptom_of(const Result& finding) { return finding.symptom.value_or(Symptom{name_of(finding.verdict)}); }

std::string symptom_text(const Symptom& symptom) {
  if (!symptom.size) return symptom.kind;
  if (!std::isfinite(*symptom.size)) return symptom.kind + " not finite";
  const double percent = 100 * *symptom.size;
  return percent >= 100 ? fmt::format("{} off by {:.0f}%", symptom.kind, percent)
                        : fmt::format("{} off by {:.3g}%", symptom.kind, percent);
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
