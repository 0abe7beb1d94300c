#pragma once

#include <string>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// The totals and each cause, as for a job summary.
std::string to_markdown(const Report& report);

}  // namespace isoloss::reports
