#pragma once

#include <string>

#include "isoloss/reports/report.h"

// Whether two findings on one property are the same failure. Known failures and `diff` both go by this.
namespace isoloss::reports {

// That of a finding. One that has no symptom of its own is known only by its verdict.
Symptom symptom_of(const Result& finding);

// "update off by 38%", "raises TypeError".
std::string symptom_text(const Symptom& symptom);

enum class Growth : uint8_t { kSmaller, kSame, kLarger };

// How the size of an error has changed, beyond what differs between machines. A size that is not finite is the largest.
// The size of a named fault is given more room, since some of those are made of rounding errors.
Growth growth(double was, double is, bool is_named);

}  // namespace isoloss::reports
