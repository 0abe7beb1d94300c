#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/conformance/subject.h"

namespace isoloss::subjects {

// Trains one rank of a case with the engine, the way docs/engine.md tells users to.
std::vector<conformance::StepObservation> run_engine_rank(const conformance::Case& c,
                                                          const conformance::Weights& initial,
                                                          const c10::intrusive_ptr<c10d::ProcessGroup>& group);

}  // namespace isoloss::subjects
