#pragma once

#include "isoloss/conformance/property.h"

namespace isoloss::conformance {

Suite accumulation_suite();
Suite world_suite();

}  // namespace isoloss::conformance
