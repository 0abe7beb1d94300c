#pragma once

#include <string>

#include "isoloss/conformance/case/case.h"
#include "isoloss/conformance/case/loss_case.h"

namespace isoloss::conformance {

// The case in words: "2 micro-batches with 1 and 3 targets, 1 rank".
std::string describe(const Case& c);
std::string describe(const LossCase& c);

}  // namespace isoloss::conformance
