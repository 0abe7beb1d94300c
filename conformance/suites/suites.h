#pragma once

#include "isoloss/conformance/property.h"

namespace isoloss::conformance {

Suite accumulation_suite();
Suite world_suite();
Suite outputs_suite();
Suite objectives_suite();
Suite scaling_suite();
Suite precision_suite();
Suite pipeline_suite();
Suite state_suite();

}  // namespace isoloss::conformance
