#pragma once

#include <nlohmann/json.hpp>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// The figures of page.mustache: for each variant, the reported loss over the expected one, against accumulation and
// against world size, and for a watched run each micro-batch's weight and each logged loss.
nlohmann::json plots_of(const Report& report);

}  // namespace isoloss::reports
