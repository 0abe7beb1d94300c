#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/engine/parallel.h"
#include "isoloss/engine/updater.h"

// Every rank calls `save_checkpoint` and `load_checkpoint`. If one fails, all throw, and nothing has changed.
namespace isoloss::engine {

// The tensors that make two replicas equal: the parameters, then the masters that are copies, then the buffers.
std::vector<at::Tensor> model_state(const MasterWeights& weights, const std::vector<at::Tensor>& buffers);

void save_checkpoint(const GroupHandle& replicas, const GroupHandle& tensor, const std::filesystem::path& path,
                     const Updater& updater, const std::vector<at::Tensor>& buffers);

void load_checkpoint(const GroupHandle& replicas, const GroupHandle& tensor, const std::filesystem::path& path,
                     Updater& updater, const std::vector<at::Tensor>& buffers);

}  // namespace isoloss::engine
