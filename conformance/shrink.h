#pragma once

#include <functional>
#include <vector>

#include "isoloss/conformance/case.h"

namespace isoloss::conformance {

// Strictly smaller cases, the boldest cuts first.
std::vector<Case> smaller_cases(const Case& c);

// Follows smaller cases for as long as one of them still fails.
Case shrink(const Case& c, const std::function<bool(const Case&)>& still_fails);

}  // namespace isoloss::conformance
