#pragma once

#include "isoloss/conformance/commands/run.h"

namespace isoloss::commands {

// The training suites on each variant of each subject, added to the run's report.
void check_subjects(Run& run);

}  // namespace isoloss::commands
