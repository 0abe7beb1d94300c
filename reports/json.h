#pragma once

#include <string>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// The report in the format isoloss.report/1, which docs/reports.md describes.
std::string to_json(const Report& report);

}  // namespace isoloss::reports
