#pragma once

#include <vector>

#include "isoloss/conformance/commands/arguments.h"
#include "isoloss/conformance/subject/subject.h"

namespace isoloss::commands {

struct PlannedVariant {
  conformance::Subject* variant;
  conformance::Settings settings;
};

// Which of a subject's variants run, and on which properties. One that the user named gets all that were selected.
std::vector<PlannedVariant> plan_variants(const conformance::LoadedSubject& subject, const Arguments& arguments);

}  // namespace isoloss::commands
