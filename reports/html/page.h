#pragma once

#include <string>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// One page that needs no script and no other file.
std::string to_html(const Report& report);

}  // namespace isoloss::reports
