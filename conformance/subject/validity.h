#pragma once

#include <optional>
#include <string>

#include "isoloss/conformance/case/case.h"

namespace isoloss::conformance {

// Why a case that was read from a file cannot be run, if so. The rest of the code takes for granted that it can.
std::optional<std::string> why_invalid(const Case& c);

}  // namespace isoloss::conformance
