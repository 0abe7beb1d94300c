#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

// In the library isoloss::nccl, which is built where the CUDA kernels are.
namespace isoloss::engine {

// Torch's NCCL group, for a program without Python. Each rank calls this with its own GPU and a handle on one store,
// such as a c10d::TCPStore. Groups may share a store; those of one size and of other members need names of their own.
// Throws if this machine has no such GPU.
c10::intrusive_ptr<c10d::ProcessGroup> nccl_group(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                  int world_size, int gpu, const std::string& name = "world");

}  // namespace isoloss::engine
