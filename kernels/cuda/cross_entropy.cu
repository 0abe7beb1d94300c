// A row belongs to one block, or in the one-pass kernel to a cluster of blocks that each take a slice of it. Each
// thread runs an online softmax over its 16-byte vectors. The block merges the results once, and then the cluster.
//
// The one-pass kernel keeps its slice in shared memory, or as much of it as row_shape.h allows, and reads the rest
// again.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <mutex>
#include <stdexcept>

#include "isoloss/kernels/backend.h"
#include "isoloss/kernels/cuda/cluster.cuh"
#include "isoloss/kernels/cuda/row_slice.cuh"
#include "isoloss/kernels/cuda/softmax.cuh"
#include "isoloss/kernels/row_shape.h"

namespace isoloss::kernels::cuda {
namespace {

enum class Pass { kStats, kGradient, kFused };

struct Launch {
  RowArgs args;
  float inverse_cap;
  float share;
  int slice_bits;    // a row has 2^slice_bits slices
  int slice_length;  // in vectors
  int kept_vectors;
};

// The kept vectors follow this in shared memory.
struct Shared {
  Scratch<RowStats> of_block;
  RowStats of_slice[kMaxSlices];
};

// What one block has of a row. The first block also has the ends.
template <class T>
struct Part {
  Row<T> row;
  Peeled peeled;
  int slice_index;
  int first_column;  // of the slice
  RowSlice slice;

  __device__ __forceinline__ Part(const Launch& launch, Row<T> whole, int index)
      : row(whole), peeled(peel(whole, kPerVector<T>)), slice_index(index) {
    const int first = index * launch.slice_length;
    const int count = max(0, min(launch.slice_length, static_cast<int>(peeled.groups) - first));
    first_column = count == 0 ? 0 : static_cast<int>(peeled.head) + first * kPerVector<T>;
    slice = {reinterpret_cast<const Vector*>(row.data + first_column),
             reinterpret_cast<Vector*>(shared_memory<Shared>() + 1), count, min(count, launch.kept_vectors)};
  }

  __device__ __forceinline__ int column(int at) const { return first_column + at * kPerVector<T>; }

  template <class Visit>
  __device__ __forceinline__ void each_end(Visit visit) const {
    if (slice_index == 0) peeled.each_end([&](int64_t end) { visit(static_cast<int>(end)); });
  }
};

template <Pass kPass, class T, class Maths>
__device__ __forceinline__ RowStats block_stats(const Maths& maths, const Part<const T>& part, int64_t target_column) {
  const Row<const T> logits = part.row;
  if (kPass == Pass::kFused) part.slice.fetch();
  // One thread reads it and the reductions spread it. So it has been read before any thread can overwrite it.
  float target = 0;
  if (part.slice_index == 0 && threadIdx.x == 0 && target_column >= 0 && target_column < logits.size) {
    target = maths.capped(widen(logits.data[target_column * logits.stride]));
  }

  typename Maths::Sum online;
  const auto add = [&](Vector bits, int at) {
    float z[kPerVector<T>];
    widen_vector<T>(bits, z);
    maths.add(online, z, part.column(at));
  };
  part.each_end([&](int column) {
    float z[] = {widen(logits.data[column * logits.stride])};
    maths.add(online, z, column);
  });
  part.slice.template each_other<false>(add);
  if (kPass == Pass::kFused) {
    part.slice.await_fetch();
    part.slice.each_kept(add);
  }
  return block_reduce(RowStats{online.max, online.sum, target, static_cast<float>(online.mean)}, no_stats(),
                      shared_memory<Shared>()->of_block, [](RowStats mine) { return Maths::merge_warp(mine); });
}

// A thread writes just the elements that it read, so `out` may be the logits.
template <Pass kPass, class T, class Maths>
__device__ __forceinline__ void write_gradient(const Maths& maths, const Part<const T>& part, int64_t target_column,
                                               const RowGradient& gradient, float target, Row<T> out) {
  const auto each_vector = [&](auto store) {
    const auto write = [&](Vector bits, int at) {
      float values[kPerVector<T>];
      widen_vector<T>(bits, values);
#pragma unroll
      for (int j = 0; j < kPerVector<T>; ++j) values[j] = maths.gradient(gradient, values[j], part.column(at) + j);
      store(values, at);
    };
    part.slice.template each_other<true>(write);
    if (kPass == Pass::kFused) part.slice.each_kept(write);
  };
  if (out.stride == 1 && is_aligned(out.data + part.first_column)) {
    auto* const to = reinterpret_cast<Vector*>(out.data + part.first_column);
    each_vector([&](const float* values, int at) { __stcs(to + at, narrow_vector<T>(values)); });
  } else {
    each_vector([&](const float* values, int at) {
      T* to = out.data + part.column(at) * out.stride;
#pragma unroll
      for (int j = 0; j < kPerVector<T>; ++j, to += out.stride) *to = narrow<T>(values[j]);
    });
  }

  // The thread that wrote the target's vector corrects it, so that the two stores keep their order.
  const T at_target = narrow<T>(maths.times_slope(gradient.at_target, target));
  if (target_column >= part.first_column && target_column < out.size &&
      part.slice.falls_to_this_thread(static_cast<int>(target_column - part.first_column) / kPerVector<T>)) {
    out.data[target_column * out.stride] = at_target;
  }
  part.each_end([&](int column) {
    const float value = maths.gradient(gradient, widen(part.row.data[column * part.row.stride]), column);
    out.data[column * out.stride] = column == target_column ? at_target : narrow<T>(value);
  });
}

template <class T>
__device__ __forceinline__ void write_zeros(const Part<T>& part) {
  auto* const to = reinterpret_cast<Vector*>(part.row.data + part.first_column);
  for (int at = threadIdx.x; at < part.slice.count; at += blockDim.x) __stcs(to + at, Vector{});
  part.each_end([&](int column) { part.row.data[column * part.row.stride] = T{}; });
}

// The bound of 1024 threads holds each to 64 registers, so registers never keep a block off a multiprocessor.
template <class T, bool kCaps, bool kSmooths, Pass kPass>
__global__ void __launch_bounds__(kMaxThreads, 1) cross_entropy_kernel(const __grid_constant__ Launch launch) {
  using Maths = Softmax<kCaps, kSmooths>;
  const RowArgs& args = launch.args;
  const int slices = kPass == Pass::kFused ? 1 << launch.slice_bits : 1;
  const int slice = blockIdx.x & (slices - 1);
  const int64_t row = blockIdx.x >> launch.slice_bits;
  const bool writes_stats = kPass != Pass::kGradient && slice == 0 && threadIdx.x == 0;
  if (args.targets[row] == kIgnoredRow) {
    if (writes_stats) args.stats[row] = no_stats();
    if (kPass != Pass::kStats) write_zeros(Part<T>(launch, args.out.row<T>(row), slice));
    return;
  }
  const Maths maths{args, launch.inverse_cap, launch.share};
  const Part<const T> part(launch, args.logits.row<const T>(row), slice);
  const int64_t target_column = args.targets[row] - args.first_class;
  RowStats stats;
  if constexpr (kPass == Pass::kGradient) {
    stats = args.stats[row];
  } else {
    if (slices > 1) join_cluster();
    stats = block_stats<kPass>(maths, part, target_column);
    if (slices > 1) {
      stats = Maths::merge_warp(gather_cluster(stats, no_stats(), shared_memory<Shared>()->of_slice, slice, slices));
    }
    if (writes_stats) args.stats[row] = stats;
  }
  if constexpr (kPass != Pass::kStats) {
    write_gradient<kPass>(maths, part, target_column, row_gradient(args, row, stats), stats.target,
                          args.out.row<T>(row));
  }
}

std::mutex forcing;
RowShape forced_shape;

RowShape shape_of_one_pass(void (*kernel)(Launch), int64_t row_bytes) {
  constexpr int kScratch = sizeof(Shared);
  const int third = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / 3;
  const RowRoom room{runs_in_clusters(kernel), device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kScratch,
                     third - device_attribute(cudaDevAttrReservedSharedMemoryPerBlock) - kScratch};
  const std::scoped_lock lock(forcing);
  if (forced_shape.threads == 0) return one_pass_shape(row_bytes, room);
  return {forced_shape.threads, room.has_clusters ? forced_shape.slices : 1,
          std::min(forced_shape.kept_bytes, room.alone)};
}

template <class T, Pass kPass>
void launch_rows(const RowArgs& args, const Queue& queue) {
  if (args.logits.size > 1 << 30) throw std::runtime_error("isoloss: CUDA: a row holds at most 2^30 logits");
  const Objective& objective = args.objective;
  void (*const kernels[2][2])(Launch) = {
      {cross_entropy_kernel<T, false, false, kPass>, cross_entropy_kernel<T, false, true, kPass>},
      {cross_entropy_kernel<T, true, false, kPass>, cross_entropy_kernel<T, true, true, kPass>}};
  const auto kernel = kernels[objective.softcap != 0][objective.label_smoothing != 0];

  const int64_t row_bytes = args.logits.size * sizeof(T);
  RowShape shape{threads_for_bytes(row_bytes, 512)};
  if (kPass == Pass::kFused && args.logits.stride == 1) shape = shape_of_one_pass(kernel, row_bytes);
  const int length = (static_cast<int>(args.logits.size / kPerVector<T>) + shape.slices - 1) / shape.slices;
  const int kept = std::min(length, shape.kept_bytes / static_cast<int>(sizeof(Vector)));
  launch(kernel, {args.rows * shape.slices, shape.threads, sizeof(Shared) + kept * sizeof(Vector), shape.slices}, queue,
         Launch{args, objective.softcap == 0 ? 0 : 1 / objective.softcap, 1 / static_cast<float>(objective.vocab_size),
                std::countr_zero(static_cast<unsigned>(shape.slices)), length, kept});
}

template <Pass kPass>
void run(const RowArgs& args, const Queue& queue) {
  with_element(args.dtype, [&](auto element) { launch_rows<decltype(element), kPass>(args, queue); });
}

}  // namespace

void force_row_shape(RowShape shape) {
  const auto is_power = [](int value, int least, int most) {
    return value >= least && value <= most && std::has_single_bit(static_cast<unsigned>(value));
  };
  if (shape.threads != 0 && !(is_power(shape.threads, kWarpSize, kMaxThreads) &&
                              is_power(shape.slices, 1, kMaxSlices) && shape.kept_bytes >= 0)) {
    throw std::invalid_argument("a row's shape has a power of 2 from 32 to 1024 threads, and 1, 2, 4 or 8 slices");
  }
  const std::scoped_lock lock(forcing);
  forced_shape = shape;
}

CrossEntropyKernels cross_entropy_kernels() { return {run<Pass::kStats>, run<Pass::kGradient>, run<Pass::kFused>}; }

}  // namespace isoloss::kernels::cuda
