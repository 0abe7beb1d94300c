#pragma once

#include <string>

#include "isoloss/reports/report.h"

// Each is empty if the report has nothing to show.
namespace isoloss::reports {

// For each variant, the reported loss over the expected one, against accumulation and against world size.
std::string loss_plots(const Report& report);

// For each workload, a bar for each contender's time, and a line at that of a copy.
std::string benchmark_bars(const Report& report);

}  // namespace isoloss::reports
