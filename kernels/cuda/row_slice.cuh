#pragma once

#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "isoloss/kernels/cuda/load_store.cuh"

namespace isoloss::kernels::cuda {

// One block's share of a row's 16-byte vectors. The first few are kept in shared memory, and the rest are read from
// global memory at each visit. A vector always falls to the same thread, so reading the kept ones needs no barrier.
struct RowSlice {
  static constexpr int kInFlight = 4;

  const Vector* vectors;
  Vector* kept;
  int count;
  int kept_count;

  // Starts all loads of the kept vectors at once. They pass through no register.
  __device__ __forceinline__ void fetch() const {
#pragma unroll 1
    for (int at = threadIdx.x; at < kept_count; at += blockDim.x) {
      __pipeline_memcpy_async(kept + at, vectors + at, sizeof(Vector));
    }
    __pipeline_commit();
  }

  __device__ __forceinline__ void await_fetch() const { __pipeline_wait_prior(0); }

  __device__ __forceinline__ bool falls_to_this_thread(int at) const {
    // The block's size is a power of 2.
    return at >= 0 && at < count && ((at < kept_count ? at : at - kept_count) & (blockDim.x - 1)) == threadIdx.x;
  }

  // Both call visit(bits, index).
  template <class Visit>
  __device__ __forceinline__ void each_kept(Visit visit) const {
#pragma unroll 1
    for (int at = threadIdx.x; at < kept_count; at += blockDim.x) visit(kept[at], at);
  }

  // The last visit goes backwards, since L2 is likeliest to hold the newest, and marks its loads as streaming.
  template <bool kIsLast, class Visit>
  __device__ __forceinline__ void each_other(Visit visit) const {
    const int threads = blockDim.x;
    const int step = kInFlight * threads;
    const int start = kept_count + threadIdx.x;
    if (start >= count) return;
#pragma unroll 1
    for (int first = kIsLast ? start + (count - 1 - start) / step * step : start; first >= start && first < count;
         first += kIsLast ? -step : step) {
      Vector bits[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + i * threads;
        if (at < count) bits[i] = kIsLast ? __ldcs(vectors + at) : __ldcg(vectors + at);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * threads < count) visit(bits[i], first + i * threads);
      }
    }
  }
};

}  // namespace isoloss::kernels::cuda
