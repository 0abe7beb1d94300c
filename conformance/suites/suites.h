#pragma once

#include "isoloss/conformance/judge/judges.h"

namespace isoloss::conformance {

struct Suite {
  std::string name;
  std::string summary;
  std::vector<Property> properties;
};

const std::vector<Suite>& all_suites();

Suite accumulation_suite();
Suite world_suite();
Suite outputs_suite();
Suite objectives_suite();
Suite scaling_suite();
Suite precision_suite();
Suite pipeline_suite();
Suite mesh_suite();
Suite state_suite();

}  // namespace isoloss::conformance
