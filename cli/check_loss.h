#pragma once

#include <string>

#include "run.h"

namespace isoloss::cli {

// The kernel suite on one loss function, added to the run's report.
void check_loss(Run& run, const std::string& name);

}  // namespace isoloss::cli
