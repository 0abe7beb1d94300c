#pragma once

#include <span>
#include <string>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

struct TextStyle {
  bool colour = false;
  bool verbose = false;  // a line for each property, not for each suite
};

// The subject's name, versions and notes.
std::string subject_text(const SubjectInfo& subject, const TextStyle& style);

// The verdicts on one variant of a subject.
std::string verdicts_text(std::span<const Result> results, const TextStyle& style);

// What went wrong, one message for each cause, and the totals.
std::string closing_text(const Report& report, const TextStyle& style);

}  // namespace isoloss::reports
