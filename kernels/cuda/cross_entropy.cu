// One block a row. Each thread runs an online softmax over its 16-byte vectors, four loads in flight, and the block
// merges the results once.
//
// The fused kernel keeps as much of the row in shared memory as fits: all of 32,000 or 50,257 bf16 logits. A thread
// reads back only what it stored itself, so that needs no barrier. The rest is read again, newest first, while L2 is
// likeliest to hold it. Whatever will not be read again is marked as streaming, to leave L2 to that rest.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "isoloss/kernels/backend.h"
#include "isoloss/kernels/cross_entropy_math.h"
#include "isoloss/kernels/cuda/load_store.cuh"
#include "isoloss/kernels/cuda/reduce.cuh"

namespace isoloss::kernels::cuda {
namespace {

constexpr int kInFlight = 4;

enum class Pass { kStats, kGradient, kFused };

struct Launch {
  RowArgs args;
  int kept_vectors;
};

// The first vectors of the row follow this in shared memory.
using Shared = Scratch<RowStats>;

__device__ __forceinline__ Vector* kept_row() { return reinterpret_cast<Vector*>(shared_memory<Shared>() + 1); }

template <bool kPlain>
__device__ __forceinline__ float capped(const Objective& objective, float z) {
  return kPlain || objective.softcap == 0 ? z : objective.softcap * tanhf(z * (1 / objective.softcap));
}

template <bool kPlain>
struct OnlineSum {
  float max = no_stats().max;
  float sum = 0;
  double mean = 0;

  template <int kCount>
  __device__ __forceinline__ void add(const RowArgs& args, float (&z)[kCount], int64_t column) {
    float higher = max;
#pragma unroll
    for (float& value : z) higher = fmaxf(higher, value = capped<kPlain>(args.objective, value));
    float terms = 0;
#pragma unroll
    for (const float value : z) terms += __expf(value - higher);
    sum = sum * __expf(max - higher) + terms;
    max = higher;
    if (kPlain || args.objective.label_smoothing == 0) return;
    // Each term is divided first, so that the sum of huge logits does not overflow.
    const float share = 1 / static_cast<float>(args.objective.vocab_size);
    float weighted = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      weighted += z[i] * share * weight_of(args.objective, args.first_class + column + i);
    }
    mean += weighted;
  }
};

template <bool kPlain>
__device__ __forceinline__ RowStats merge_warp(RowStats mine) {
  const float max = warp_reduce(mine.max, [](float a, float b) { return fmaxf(a, b); });
  return {max, warp_sum(mine.sum * __expf(mine.max - max)), warp_sum(mine.target), kPlain ? 0 : warp_sum(mine.mean)};
}

template <class T, bool kPlain, Pass kPass>
__device__ __forceinline__ RowStats row_stats(const Launch& launch, Row<const T> logits, int64_t target_column) {
  const RowArgs& args = launch.args;
  // One thread reads it and the reduction spreads it. So it has been read before any thread can overwrite it.
  float target = 0;
  if (threadIdx.x == 0 && target_column >= 0 && target_column < logits.size) {
    target = capped<kPlain>(args.objective, widen(logits.data[target_column * logits.stride]));
  }

  OnlineSum<kPlain> online;
  const Peeled parts = peel(logits, kPerVector<T>);
  const auto* const body = reinterpret_cast<const Vector*>(logits.data + parts.head);
  for (int64_t first = threadIdx.x; first < parts.groups; first += kInFlight * blockDim.x) {
    Vector bits[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = first + i * blockDim.x;
      if (at < parts.groups) bits[i] = at < launch.kept_vectors ? __ldcs(body + at) : __ldcg(body + at);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = first + i * blockDim.x;
      if (at >= parts.groups) break;
      if (kPass == Pass::kFused && at < launch.kept_vectors) kept_row()[at] = bits[i];
      float z[kPerVector<T>];
      widen_vector<T>(bits[i], z);
      online.add(args, z, parts.head + at * kPerVector<T>);
    }
  }
  parts.each_end([&](int64_t column) {
    float z[] = {widen(logits.data[column * logits.stride])};
    online.add(args, z, column);
  });
  return block_reduce(RowStats{online.max, online.sum, target, static_cast<float>(online.mean)}, no_stats(),
                      *shared_memory<Shared>(), [](RowStats mine) { return merge_warp<kPlain>(mine); });
}

template <bool kPlain>
__device__ __forceinline__ float gradient_at(const RowArgs& args, const RowGradient& gradient, float logit,
                                             int64_t column, bool is_target) {
  const float z = capped<kPlain>(args.objective, logit);
  float value = gradient.factor * __expf(z - gradient.max);
  if (!kPlain && gradient.uniform != 0) {
    value -= gradient.uniform * weight_of(args.objective, args.first_class + column);
  }
  if (is_target) value = gradient.at_target;
  return kPlain ? value : value * softcap_slope(z, args.objective.softcap);
}

// A thread writes just the elements that it read, so `out` may be the logits.
template <class T, bool kPlain, Pass kPass>
__device__ __forceinline__ void write_gradient(const Launch& launch, Row<const T> logits, int64_t target_column,
                                               const RowGradient& gradient, Row<T> out) {
  const RowArgs& args = launch.args;
  const Peeled parts = peel(logits, kPerVector<T>);
  const auto* const body = reinterpret_cast<const Vector*>(logits.data + parts.head);
  const bool stores_vectors = out.stride == 1 && is_aligned(out.data + parts.head);
  const int64_t step = kInFlight * blockDim.x;
  for (int64_t first = parts.groups / step * step + threadIdx.x; first >= 0; first -= step) {
    Vector bits[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = first + i * blockDim.x;
      if (at >= parts.groups) break;
      bits[i] = kPass == Pass::kFused && at < launch.kept_vectors ? kept_row()[at] : __ldcs(body + at);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = first + i * blockDim.x;
      if (at >= parts.groups) break;
      const int64_t column = parts.head + at * kPerVector<T>;
      const auto distance = static_cast<uint64_t>(target_column - column);
      const int target_lane = distance < kPerVector<T> ? static_cast<int>(distance) : -1;
      float values[kPerVector<T>];
      widen_vector<T>(bits[i], values);
#pragma unroll
      for (int j = 0; j < kPerVector<T>; ++j) {
        values[j] = gradient_at<kPlain>(args, gradient, values[j], column + j, j == target_lane);
      }
      if (stores_vectors) {
        __stcs(reinterpret_cast<Vector*>(out.data + column), narrow_vector<T>(values));
        continue;
      }
      T* to = out.data + column * out.stride;
#pragma unroll
      for (int j = 0; j < kPerVector<T>; ++j, to += out.stride) *to = narrow<T>(values[j]);
    }
  }
  parts.each_end([&](int64_t column) {
    const float logit = widen(logits.data[column * logits.stride]);
    out.data[column * out.stride] =
        narrow<T>(gradient_at<kPlain>(args, gradient, logit, column, column == target_column));
  });
}

template <class T>
__device__ __forceinline__ void write_zeros(Row<T> out) {
  const Peeled parts = peel(out, kPerVector<T>);
  auto* const body = reinterpret_cast<Vector*>(out.data + parts.head);
  for (int64_t at = threadIdx.x; at < parts.groups; at += blockDim.x) __stcs(body + at, Vector{});
  parts.each_end([&](int64_t column) { out.data[column * out.stride] = T{}; });
}

// The plain kernels must fit 1024 threads, and so 64 registers a thread. The others need more registers than that.
constexpr int kMaxThreadsWithOptions = 512;

template <class T, bool kPlain, Pass kPass>
__global__ void __launch_bounds__(kPlain ? kMaxThreads : kMaxThreadsWithOptions, 1)
    cross_entropy_kernel(const __grid_constant__ Launch launch) {
  const RowArgs& args = launch.args;
  const int64_t row = blockIdx.x;
  if (args.targets[row] == kIgnoredRow) {
    if (kPass != Pass::kGradient && threadIdx.x == 0) args.stats[row] = no_stats();
    if (kPass != Pass::kStats) write_zeros(args.out.row<T>(row));
    return;
  }
  const auto logits = args.logits.row<const T>(row);
  const int64_t target_column = args.targets[row] - args.first_class;
  RowStats stats;
  if constexpr (kPass == Pass::kGradient) {
    stats = args.stats[row];
  } else {
    stats = row_stats<T, kPlain, kPass>(launch, logits, target_column);
    if (threadIdx.x == 0) args.stats[row] = stats;
  }
  if constexpr (kPass != Pass::kStats) {
    write_gradient<T, kPlain, kPass>(launch, logits, target_column, row_gradient(args, row, stats),
                                     args.out.row<T>(row));
  }
}

template <class T, bool kPlain, Pass kPass>
void launch_rows(const RowArgs& args, const Queue& queue) {
  const int64_t vectors = args.logits.size / kPerVector<T>;
  // About eight vectors a thread. Two blocks of 512 share a multiprocessor, and one can load while the other reduces.
  int threads = kWarpSize;
  while (threads < kMaxThreadsWithOptions && 8 * threads < vectors) threads *= 2;
  int64_t kept = 0;
  if (kPass == Pass::kFused && args.logits.stride == 1) {
    const int64_t limit = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    kept = std::min<int64_t>(vectors, (limit - sizeof(Shared)) / sizeof(Vector));
    // A block that needs over half the shared memory is alone, and must keep the memory system busy by itself.
    if (kPlain && 2 * kept * int64_t{sizeof(Vector)} > limit) threads = kMaxThreads;
  }
  launch(cross_entropy_kernel<T, kPlain, kPass>, {args.rows, threads, sizeof(Shared) + kept * sizeof(Vector)}, queue,
         Launch{args, static_cast<int>(kept)});
}

template <Pass kPass>
void run(const RowArgs& args, const Queue& queue) {
  with_element(args.dtype, [&](auto element) {
    using T = decltype(element);
    (is_plain(args.objective) ? launch_rows<T, true, kPass> : launch_rows<T, false, kPass>)(args, queue);
  });
}

}  // namespace

CrossEntropyKernels cross_entropy_kernels() { return {run<Pass::kStats>, run<Pass::kGradient>, run<Pass::kFused>}; }

}  // namespace isoloss::kernels::cuda
