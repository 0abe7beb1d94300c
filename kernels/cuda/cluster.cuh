#pragma once

#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include "isoloss/kernels/cuda/launch.cuh"

// An exchange between the blocks of a cluster, through each other's shared memory. It needs sm_90 or later.
namespace isoloss::kernels::cuda {

// A new GPU may run code that was compiled for an older one, so the kernel is asked as well as the device.
template <class Args>
bool runs_in_clusters(void (*kernel)(Args)) {
  if (device_attribute(cudaDevAttrClusterLaunch) == 0) return false;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion >= 90;
}

// Tells the other blocks that this one has started, so that its shared memory exists. It does not wait.
__device__ __forceinline__ void join_cluster() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().barrier_arrive();
#endif
}

// Every thread calls this once, after join_cluster, with its block's value. Lane i of each warp gets that of block i.
// Each block writes into the others' `slots`, and not the reverse, so that none need outlive the exchange.
template <class T>
__device__ __forceinline__ T gather_cluster(T value, T neutral, T* slots, int block, int blocks) {
#if __CUDA_ARCH__ >= 900
  const auto cluster = cooperative_groups::this_cluster();
  cluster.barrier_wait();
  if (static_cast<int>(threadIdx.x) < blocks) *cluster.map_shared_rank(slots + block, threadIdx.x) = value;
  cluster.sync();
#else
  __trap();
#endif
  const int lane = threadIdx.x % kWarpSize;
  return lane < blocks ? slots[lane] : neutral;
}

}  // namespace isoloss::kernels::cuda
