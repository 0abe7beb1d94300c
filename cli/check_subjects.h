#pragma once

#include "run.h"

namespace isoloss::cli {

// The training suites on each variant of each subject, added to the run's report.
void check_subjects(Run& run);

}  // namespace isoloss::cli
