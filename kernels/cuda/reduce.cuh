#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "isoloss/kernels/cuda/launch.cuh"

// Reductions in a fixed order and without atomics. CUB's would serve, but they are inline PTX, which the tests' SIMT
// shim cannot execute.
namespace isoloss::kernels::cuda {

// Every lane gets the result.
template <class T, class Merge>
__device__ __forceinline__ T warp_reduce(T value, Merge merge) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = merge(value, __shfl_xor_sync(0xffffffffU, value, distance));
  }
  return value;
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

// Shared memory for one reduction. To use it for another, wait at a barrier in between.
template <class T>
struct Scratch {
  T of_warp[kMaxThreads / kWarpSize];
};

// Every thread gets the result of `across_warp` over the whole block, whose warps must be full.
template <class T, class AcrossWarp>
__device__ __forceinline__ T block_reduce(T value, T neutral, Scratch<T>& scratch, AcrossWarp across_warp) {
  value = across_warp(value);
  if (blockDim.x == kWarpSize) return value;
  const unsigned lane = threadIdx.x % kWarpSize;
  if (lane == 0) scratch.of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return across_warp(lane < blockDim.x / kWarpSize ? scratch.of_warp[lane] : neutral);
}

__device__ __forceinline__ double block_sum(double value, Scratch<double>& scratch) {
  return block_reduce(value, 0.0, scratch, [](double x) { return warp_sum(x); });
}

}  // namespace isoloss::kernels::cuda
