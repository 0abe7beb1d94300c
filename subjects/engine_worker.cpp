// The engine as one rank of a Python worker. LibTorch cannot make a Gloo group from C++, so the worker makes it with
// torch.distributed, loads this library, and passes the groups' names.
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "isoloss/conformance/subject/protocol.h"
#include "isoloss/subjects/engine_rank.h"

namespace isoloss::subjects {
namespace {

std::string run(const std::string& request_json, const std::string& replicas, const std::string& stages,
                const std::string& folder, at::Device device) {
  const conformance::RunRequest request = conformance::parse_run_request(request_json);
  const EngineRank rank{.replicas = c10d::resolve_process_group(replicas),
                        .stages = c10d::resolve_process_group(stages),
                        .folder = folder,
                        .device = device};
  return conformance::steps_to_json(run_engine_rank(request.c, request.initial, rank));
}

}  // namespace

TORCH_LIBRARY(isoloss_engine, library) { library.def("run", run); }

}  // namespace isoloss::subjects
