// The engine as one rank of a Python worker. LibTorch cannot make a Gloo group from C++, so the worker makes it with
// torch.distributed, loads this library, and passes the groups' names.
#include <ATen/ATen.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "isoloss/conformance/subject/protocol.h"
#include "isoloss/subjects/engine_rank.h"

namespace isoloss::subjects {
namespace {

using conformance::MeshAxis;

// The request and the reply are messages of the protocol, as tensors of bytes. The groups are in MeshAxis's order.
at::Tensor run(const at::Tensor& message, const std::vector<std::string>& groups, const std::string& folder,
               at::Device device) {
  const conformance::RunRequest request =
      conformance::parse_run_request({static_cast<const char*>(message.const_data_ptr()), message.nbytes()});
  const auto along = [&](MeshAxis axis) { return c10d::resolve_process_group(groups.at(static_cast<size_t>(axis))); };
  const EngineRank rank{.replicas = along(MeshAxis::kReplica),
                        .stages = along(MeshAxis::kStage),
                        .axes = {.context = along(MeshAxis::kContext), .tensor = along(MeshAxis::kTensor)},
                        .folder = folder,
                        .device = device};
  std::string reply = conformance::steps_message(run_engine_rank(request.c, request.initial, rank));
  return at::from_blob(reply.data(), {std::ssize(reply)}, at::kByte).clone();
}

}  // namespace

TORCH_LIBRARY(isoloss_engine, library) { library.def("run", run); }

}  // namespace isoloss::subjects
