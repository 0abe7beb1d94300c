#pragma once

#include <string>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// A test suite for each variant of a subject, and a test case for each property. Known failures are skipped ones.
std::string to_junit(const Report& report);

}  // namespace isoloss::reports
