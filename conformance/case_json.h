#pragma once

#include <nlohmann/json.hpp>

#include "isoloss/conformance/case.h"

namespace isoloss::conformance {

void to_json(nlohmann::json& json, const Case& c);
void from_json(const nlohmann::json& json, Case& c);

Reduction reduction_named(const std::string& name);

}  // namespace isoloss::conformance
