#include "isoloss/conformance/suites/suites.h"

namespace isoloss::conformance {

const std::vector<Suite>& all_suites() {
  static const std::vector<Suite> kSuites{accumulation_suite(), world_suite(),   outputs_suite(),
                                          objectives_suite(),   scaling_suite(), precision_suite(),
                                          pipeline_suite(),     mesh_suite(),    state_suite()};
  return kSuites;
}

}  // namespace isoloss::conformance
