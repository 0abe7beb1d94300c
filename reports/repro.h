#pragma once

#include <string>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// The whole repro script of a finding: a comment that says what it shows, and `result.script`. If the subject could not
// write one, the script holds the counterexample and runs `isoloss replay` on it.
std::string repro_script(const Result& result, const SubjectInfo& subject, const Invocation& invocation);

}  // namespace isoloss::reports
