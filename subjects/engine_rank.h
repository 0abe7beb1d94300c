#pragma once

#include <filesystem>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/conformance/subject/subject.h"
#include "isoloss/engine/parallel.h"

namespace isoloss::subjects {

struct EngineRank {
  c10::intrusive_ptr<c10d::ProcessGroup> replicas;
  c10::intrusive_ptr<c10d::ProcessGroup> stages;  // only for a case with a pipeline
  engine::Axes axes;                              // their groups
  std::filesystem::path folder;                   // for a checkpoint; the same on all ranks
  at::Device device = at::kCPU;
  bool compute_fp32_loss = true;
};

// Trains one rank of a case with the engine, the way docs/engine.md tells users to.
std::vector<conformance::StepTrace> run_engine_rank(const conformance::Case& c, const conformance::Weights& initial,
                                                    const EngineRank& rank);

}  // namespace isoloss::subjects
