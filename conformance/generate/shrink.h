#pragma once

#include <functional>
#include <type_traits>
#include <vector>

#include "isoloss/conformance/case/case.h"
#include "isoloss/conformance/case/loss_case.h"

namespace isoloss::conformance {

// Strictly smaller cases, the boldest cuts first.
std::vector<Case> smaller_cases(const Case& c);
// Only sizes change, so that a smaller case is still one of its property.
std::vector<LossCase> smaller_cases(const LossCase& c);

// Follows smaller cases for as long as one of them still fails.
template <typename AnyCase>
AnyCase shrink(const AnyCase& c, const std::function<bool(const std::type_identity_t<AnyCase>&)>& still_fails);

}  // namespace isoloss::conformance
