#include "isoloss/engine/comm/nccl.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDAFunctions.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "isoloss/engine/comm/group_store.h"

// Newer releases of Torch have replaced the class by one with the same constructor.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace isoloss::engine {

c10::intrusive_ptr<c10d::ProcessGroup> nccl_group(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                  int world_size, int gpu, const std::string& name) {
  TORCH_CHECK_VALUE(rank >= 0 && rank < world_size, "nccl_group: the rank must be in [0, ", world_size, "), but is ",
                    rank);
  const int gpus = c10::cuda::device_count();  // NOLINT(bugprone-signed-char-misuse): a count in an int8_t
  TORCH_CHECK_VALUE(gpu >= 0 && gpu < gpus, "nccl_group: rank ", rank, " needs GPU ", gpu, ", but this machine has ",
                    gpus, gpus == 1 ? " GPU" : " GPUs");
  const at::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(gpu));
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::set_device(device.index());

  utsname machine{};
  ::uname(&machine);
  const std::string member = c10::str("GPU ", gpu, " of process ", ::getpid(), " on ", machine.nodename);
  const auto own_store = group_store(store, name, rank, world_size, member);
  const auto options = NcclBackend::Options::create();
  const auto group = c10::make_intrusive<c10d::ProcessGroup>(own_store, rank, world_size);
  group->setBoundDeviceId(device);
  group->setDefaultBackend(c10d::ProcessGroup::BackendType::NCCL);
  group->setBackend(at::kCUDA, c10d::ProcessGroup::BackendType::NCCL,
                    c10::make_intrusive<NcclBackend>(own_store, rank, world_size, options));
  return group;
}

}  // namespace isoloss::engine
