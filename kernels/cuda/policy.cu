// A row belongs to one block, which reads it for its maximum, for its sums and for its gradient.
#include <cmath>
#include <cstdint>

#include "isoloss/kernels/backend.h"
#include "isoloss/kernels/cuda/load_store.cuh"
#include "isoloss/kernels/cuda/softmax.cuh"
#include "isoloss/kernels/row_shape.h"

namespace isoloss::kernels::cuda {
namespace {

struct Shared {
  Scratch<float> of_max;
  Scratch<PolicySums> of_sums;
};

// Calls `visit(logit, column)` for this thread's part of the row. With kWrites, the result replaces the logit.
template <bool kWrites, class T, class Visit>
__device__ __forceinline__ void each_logit(Row<T> row, Visit visit) {
  const Peeled peeled = peel(row, kPerVector<T>);
  peeled.each_end([&](int64_t column) {
    const float value = visit(widen(row.data[column]), column);
    if (kWrites) row.data[column] = narrow<T>(value);
  });
  for (int64_t at = threadIdx.x; at < peeled.groups; at += blockDim.x) {
    const int64_t column = peeled.head + at * kPerVector<T>;
    auto* const vector = reinterpret_cast<Vector*>(row.data + column);
    float values[kPerVector<T>];
    widen_vector<T>(*vector, values);
#pragma unroll
    for (int j = 0; j < kPerVector<T>; ++j) values[j] = visit(values[j], column + j);
    if (kWrites) *vector = narrow_vector<T>(values);
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1) policy_kernel(const __grid_constant__ PolicyArgs args) {
  const int64_t row = blockIdx.x;
  const int64_t target = args.targets[row];
  const Row<T> logits = args.logits.row<T>(row);
  if (target == kIgnoredRow) {
    if (threadIdx.x < 2) args.results[2 * row + threadIdx.x] = 0;
    if (args.upstream) each_logit<true>(logits, [](float, int64_t) { return 0.0F; });
    return;
  }
  // The reductions lie between this and any thread's write.
  const float target_logit = widen(logits.data[target]);
  float max = -INFINITY;
  each_logit<false>(logits, [&](float z, int64_t) { return max = fmaxf(max, z); });
  max = block_reduce(max, -INFINITY, shared_memory<Shared>()->of_max,
                     [](float mine) { return warp_reduce(mine, [](float a, float b) { return fmaxf(a, b); }); });
  const auto exponent = [&](float z) {
    const float x = (z - max) * args.inverse_temperature;
    return x < kLeastExponent ? kLeastExponent : x;
  };

  float terms = 0;
  float weighted = 0;
  each_logit<false>(logits, [&](float z, int64_t) {
    const float x = exponent(z);
    const float term = exp_below(x, 0);
    weighted += term * x;
    return terms += term;
  });
  const PolicySums sums =
      block_reduce(PolicySums{terms, weighted}, PolicySums{}, shared_memory<Shared>()->of_sums,
                   [](PolicySums mine) { return PolicySums{warp_sum(mine.terms), warp_sum(mine.weighted)}; });
  if (threadIdx.x == 0) write_policy_results(args, row, sums, (target_logit - max) * args.inverse_temperature);
  if (!args.upstream) return;

  const PolicyGradient gradient = policy_gradient(args, row, sums);
  each_logit<true>(logits, [&](float z, int64_t column) {
    const float x = exponent(z);
    return exp_below(x, 0) * (gradient.constant + gradient.slope * x) + (column == target ? gradient.of_target : 0);
  });
}

void policy(const PolicyArgs& args, const Queue& queue) {
  with_element(args.dtype, [&](auto element) {
    const int threads = threads_for_bytes(args.logits.size * sizeof(element), 512);
    launch(policy_kernel<decltype(element)>, {args.rows, threads, sizeof(Shared)}, queue, args);
  });
}

}  // namespace

PolicyKernels policy_kernels() { return {policy}; }

}  // namespace isoloss::kernels::cuda
