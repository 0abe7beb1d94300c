#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#include "isoloss/kernels/cross_entropy_math.h"
#include "isoloss/kernels/cuda/reduce.cuh"

// What the cross-entropy computes for each logit. The options are template arguments, so a kernel pays only for its
// own.
namespace isoloss::kernels::cuda {

#ifdef __CUDACC__
// One instruction. The library's exp2f spends three more on results below 2^-126, which are 0 here.
__device__ __forceinline__ float exp2_flushed(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}
#endif

// The subtraction stays apart from the product. Fusing them would round the maximum, which matters for large logits.
__device__ __forceinline__ float exp_below(float z, float max) { return exp2_flushed((z - max) * 1.44269504F); }

template <bool kCaps, bool kSmooths>
struct Softmax {
  const RowArgs& args;
  float inverse_cap;
  float share;  // of one class in the mean. Each term is multiplied first, so a sum of huge logits does not overflow.

  __device__ __forceinline__ float capped(float logit) const {
    return kCaps ? args.objective.softcap * tanhf(logit * inverse_cap) : logit;
  }

  __device__ __forceinline__ float weight(int column) const {
    return weight_of(args.objective, args.first_class + column);
  }

  struct Sum {
    float max = no_stats().max;
    float sum = 0;
    double mean = 0;
  };

  // An online softmax. `z` holds the logits from `column` on.
  template <int kCount>
  __device__ __forceinline__ void add(Sum& so_far, float (&z)[kCount], int column) const {
    float higher = so_far.max;
#pragma unroll
    for (float& value : z) higher = fmaxf(higher, value = capped(value));
    float terms = exp_below(z[0], higher);
#pragma unroll
    for (int i = 1; i < kCount; ++i) terms += exp_below(z[i], higher);
    so_far.sum = so_far.sum * exp_below(so_far.max, higher) + terms;
    so_far.max = higher;
    if (!kSmooths) return;
    float weighted = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) weighted += z[i] * share * weight(column + i);
    so_far.mean += weighted;
  }

  static __device__ __forceinline__ RowStats merge_warp(RowStats mine) {
    const float max = warp_reduce(mine.max, [](float a, float b) { return fmaxf(a, b); });
    return {max, warp_sum(mine.sum * exp_below(mine.max, max)), warp_sum(mine.target),
            kSmooths ? warp_sum(mine.mean) : 0};
  }

  // As a product of two factors, the softcap's slope is exactly 0 at the cap.
  __device__ __forceinline__ float times_slope(float value, float z) const {
    return kCaps ? value * ((args.objective.softcap - z) * inverse_cap * (z * inverse_cap + 1)) : value;
  }

  // For any class but the target.
  __device__ __forceinline__ float gradient(const RowGradient& row, float logit, int column) const {
    const float z = capped(logit);
    const float value = row.factor * exp_below(z, row.max);
    return times_slope(kSmooths ? value - row.uniform * weight(column) : value, z);
  }
};

}  // namespace isoloss::kernels::cuda
