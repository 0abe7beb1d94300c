#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// One difference between two reports.
struct Change {
  // The regressions come first.
  enum class Kind : uint8_t {
    kNewFailure,
    kNewCause,
    kWorseFailure,
    kLostCoverage,
    kSlower,
    kCannotTell,
    kNearerTolerance,
    kSmallerFailure,
    kFixed,
    kFaster,
    kNewCoverage,
    kVersion,
  };

  Kind kind;
  std::string subject;  // with its variant and model; or a benchmark's workload
  std::string what;     // a property, a package or a contender
  std::string before;
  std::string after;
  std::vector<Cause> causes;

  bool is_regression() const { return kind <= Kind::kSlower; }
};

// Sorted by kind, and within a kind in the reports' order.
std::vector<Change> diff(const Report& before, const Report& after);

// kFinding after a regression, and otherwise kNotChecked if there is something that the reports cannot tell.
ExitStatus exit_status(const std::vector<Change>& changes);

std::string diff_text(const std::vector<Change>& changes);
std::string diff_markdown(const std::vector<Change>& changes);
std::string diff_json(const std::vector<Change>& changes);

}  // namespace isoloss::reports
