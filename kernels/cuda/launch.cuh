#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "isoloss/kernels/queue.h"

namespace isoloss::kernels::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxThreads = 1024;

// All shared memory is dynamic, so that a launch states the whole of it.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("isoloss: CUDA: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

struct Shape {
  int64_t blocks;
  int threads;
  size_t shared_bytes;
  int cluster = 1;  // how many adjacent blocks start together
};

// Waits for nothing and allocates nothing, so it can be captured in a CUDA graph.
template <class Args>
void launch(void (*kernel)(Args), Shape shape, const Queue& queue, const Args& args) {
  static_assert(sizeof(Args) <= 4096, "older drivers take no longer arguments");
  constexpr size_t kSharedWithoutAsking = 48 << 10;
  if (shape.blocks == 0) return;
  if (shape.blocks > INT_MAX) throw std::runtime_error("isoloss: CUDA: a kernel takes at most 2^31 - 1 blocks");
  if (shape.shared_bytes > kSharedWithoutAsking) {
    // Always the device's limit, so that launches from several threads do not lower it for each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)));
  }
  cudaLaunchConfig_t config{};
  config.gridDim.x = static_cast<unsigned>(shape.blocks);
  config.gridDim.y = config.gridDim.z = config.blockDim.y = config.blockDim.z = 1;
  config.blockDim.x = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim.x = shape.cluster;
  cluster.val.clusterDim.y = cluster.val.clusterDim.z = 1;
  config.attrs = &cluster;
  config.numAttrs = shape.cluster > 1 ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, args));
}

}  // namespace isoloss::kernels::cuda
