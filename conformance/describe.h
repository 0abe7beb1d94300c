#pragma once

#include <string>

#include "isoloss/conformance/case.h"

namespace isoloss::conformance {

// The case in words: "2 micro-batches with 1 and 3 targets, 1 rank".
std::string describe(const Case& c);

}  // namespace isoloss::conformance
