// One launch serves many tensors, with one block for each chunk. The list travels in the kernel's arguments, so nothing
// is copied to the device and a CUDA graph holds all that it needs.
#include <cstdint>
#include <span>

#include "isoloss/kernels/backend.h"
#include "isoloss/kernels/cuda/load_store.cuh"
#include "isoloss/kernels/cuda/reduce.cuh"

namespace isoloss::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRunsInBatch = 96;
constexpr int kGroup = 8;  // elements: one vector of 16-bit ones, or two of fp32
constexpr int kInFlight = 2;

struct Batch {
  Run runs[kRunsInBatch];
  int64_t first_chunks[kRunsInBatch];
  int count;
  Factor factor;
  bool accumulate;
  double* sums;  // one for each of this batch's chunks
};

struct Chunk {
  const Run& run;
  int64_t first;

  template <class T>
  __device__ __forceinline__ Row<T> destination() const {
    const int64_t rest = run.size - first;
    return {static_cast<T*>(run.destination) + first, rest < kChunkSize ? rest : kChunkSize, 1};
  }
};

__device__ __forceinline__ Chunk my_chunk(const Batch& batch) {
  int low = 0;
  for (int high = batch.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (batch.first_chunks[middle] <= blockIdx.x ? low : high) = middle;
  }
  return {batch.runs[low], (blockIdx.x - batch.first_chunks[low]) * kChunkSize};
}

template <class Body>
__device__ __forceinline__ void with_type(Dtype dtype, Body body) {
  dtype == Dtype::kFloat32 ? body(float{}) : dtype == Dtype::kBfloat16 ? body(Bfloat16{}) : body(Float16{});
}

template <class T>
__device__ __forceinline__ void load_group(const T* from, float* values) {
#pragma unroll
  for (int i = 0; i < kGroup; i += kPerVector<T>) {
    widen_vector<T>(__ldcg(reinterpret_cast<const Vector*>(from + i)), values + i);
  }
}

// Leaves the values as they were stored, which is rounded.
template <class T>
__device__ __forceinline__ void store_group(float* values, T* to) {
#pragma unroll
  for (int i = 0; i < kGroup; i += kPerVector<T>) {
    const Vector bits = narrow_vector<T>(values + i);
    __stcg(reinterpret_cast<Vector*>(to + i), bits);
    widen_vector<T>(bits, values + i);
  }
}

// Calls use(values, index of the first) for this thread's groups of `from`, with several loads in flight.
template <class T, class Use>
__device__ __forceinline__ void each_group(const T* from, const Peeled& parts, Use use) {
  for (int first = threadIdx.x; first < parts.groups; first += kInFlight * kThreads) {
    float values[kInFlight][kGroup] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = first + i * kThreads;
      if (group < parts.groups) load_group(from + parts.head + group * kGroup, values[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int group = first + i * kThreads;
      if (group < parts.groups) use(values[i], parts.head + group * kGroup);
    }
  }
}

template <class T>
__device__ __forceinline__ double unscale_chunk(Row<T> row, float factor) {
  double sum = 0;
  const Peeled parts = peel(row, kGroup);
  each_group(row.data, parts, [&](float* values, int64_t at) {
    if (factor != 1) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) values[i] *= factor;
      store_group(values, row.data + at);
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) sum += double{values[i]} * values[i];
  });
  parts.each_end([&](int64_t at) {
    const T stored = narrow<T>(widen(row.data[at]) * factor);
    if (factor != 1) row.data[at] = stored;
    sum += double{widen(stored)} * widen(stored);
  });
  return sum;
}

__global__ void __launch_bounds__(kThreads) unscale_kernel(const __grid_constant__ Batch batch) {
  const Chunk chunk = my_chunk(batch);
  double sum = 0;
  with_type(chunk.run.destination_dtype,
            [&](auto element) { sum = unscale_chunk(chunk.destination<decltype(element)>(), batch.factor.value()); });
  sum = block_sum(sum, *shared_memory<Scratch<double>>());
  if (threadIdx.x == 0) batch.sums[blockIdx.x] = sum;
}

struct Sum {
  const double* values;
  int64_t count;
  double* total;
};

__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ Sum args) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < args.count; i += kThreads) sum += args.values[i];
  sum = block_sum(sum, *shared_memory<Scratch<double>>());
  if (threadIdx.x == 0) *args.total = sum;
}

template <class To, class From>
__device__ __forceinline__ void scale_chunk(Row<To> to, const From* from, float factor, bool accumulate) {
  Peeled parts = peel(to, kGroup);
  if (!is_aligned(from + parts.head)) parts.groups = 0;
  each_group(from, parts, [&](float* values, int64_t at) {
    float before[kGroup] = {};
    if (accumulate) load_group(to.data + at, before);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) values[i] = accumulate ? fmaf(values[i], factor, before[i]) : values[i] * factor;
    store_group(values, to.data + at);
  });
  parts.each_end([&](int64_t at) {
    const float value = widen(from[at]);
    to.data[at] = narrow<To>(accumulate ? fmaf(value, factor, widen(to.data[at])) : value * factor);
  });
}

__global__ void __launch_bounds__(kThreads) scale_kernel(const __grid_constant__ Batch batch) {
  const Chunk chunk = my_chunk(batch);
  with_type(chunk.run.destination_dtype, [&](auto to) {
    with_type(chunk.run.source_dtype, [&](auto from) {
      scale_chunk(chunk.destination<decltype(to)>(), static_cast<const decltype(from)*>(chunk.run.source) + chunk.first,
                  batch.factor.value(), batch.accumulate);
    });
  });
}

__global__ void scaler_kernel(const __grid_constant__ ScalerArgs args) { advance_scaler(args); }

// Returns the number of chunks.
int64_t launch_batches(void (*kernel)(Batch), std::span<const Run> runs, Batch batch, const Queue& queue) {
  int64_t launched = 0;
  int64_t chunks = 0;
  for (const Run& run : runs) {
    if (run.size > 0) {
      batch.first_chunks[batch.count] = chunks;
      batch.runs[batch.count++] = run;
      chunks += chunks_in(run.size);
    }
    if (batch.count < kRunsInBatch && &run != &runs.back()) continue;
    launch(kernel, {chunks, kThreads, sizeof(Scratch<double>)}, queue, batch);
    if (batch.sums) batch.sums += chunks;
    launched += chunks;
    chunks = batch.count = 0;
  }
  return launched;
}

void unscale_check_norm(std::span<const Run> runs, Factor factor, double* scratch, double* sum_of_squares,
                        const Queue& queue) {
  const int64_t chunks = launch_batches(unscale_kernel, runs, {{}, {}, 0, factor, false, scratch}, queue);
  launch(sum_kernel, {1, kThreads, sizeof(Scratch<double>)}, queue, Sum{scratch, chunks, sum_of_squares});
}

void scale_accumulate(std::span<const Run> runs, Factor factor, bool accumulate, const Queue& queue) {
  launch_batches(scale_kernel, runs, {{}, {}, 0, factor, accumulate, nullptr}, queue);
}

void update_scale(const ScalerArgs& args, const Queue& queue) { launch(scaler_kernel, {1, 1, 0}, queue, args); }

}  // namespace

MultiTensorKernels multi_tensor_kernels() { return {unscale_check_norm, scale_accumulate, update_scale}; }

}  // namespace isoloss::kernels::cuda
