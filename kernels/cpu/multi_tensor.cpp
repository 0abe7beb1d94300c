#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "isoloss/kernels/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "isoloss/kernels/cpu/multi_tensor.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "isoloss/kernels/cpu/load_store-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isoloss::kernels::cpu::HWY_NAMESPACE {

template <bool kAccumulate, class To, class From>
HWY_INLINE void scale_run(To* to, const From* from, int64_t size, float scale) {
  const Floats factor = floats(scale);
  int64_t i = 0;
  for (; i + lanes() <= size; i += lanes()) {
    const Floats values = load(from + i);
    store(kAccumulate ? hn::MulAdd(values, factor, load(to + i)) : hn::Mul(values, factor), to + i);
  }
  const int64_t rest = size - i;
  if (rest == 0) return;
  const Floats values = load_part(from + i, rest, 0);
  store_part(kAccumulate ? hn::MulAdd(values, factor, load_part(to + i, rest, 0)) : hn::Mul(values, factor), to + i,
             rest);
}

// Small enough to stay in the first-level cache from the multiplication to the sum.
inline constexpr int64_t kBlock = 512;

// Reads back what was stored, so that an fp16 product that overflowed only when it was rounded is seen.
template <class T>
HWY_INLINE double block_sum_of_squares(const T* block, int64_t size) {
  const hn::CappedTag<double, kMaxLanes / 2> doubles;
  const hn::Rebind<float, decltype(doubles)> narrow;
  const auto step = static_cast<int64_t>(hn::Lanes(doubles));
  HWY_ALIGN float wide[kBlock + 2 * kMaxLanes];
  scale_run<false>(wide, block, size, 1);
  std::fill_n(wide + size, 2 * kMaxLanes, 0.0f);
  const auto add_squares = [&](int64_t i, auto& sum) HWY_ATTR {
    const auto values = hn::PromoteTo(doubles, hn::LoadU(narrow, wide + i));
    sum = hn::MulAdd(values, values, sum);
  };
  // Four sums, so that an addition need not wait for the one before it.
  auto a = hn::Zero(doubles);
  auto b = a;
  auto c = a;
  auto d = a;
  for (int64_t i = 0; i < size; i += 4 * step) {
    add_squares(i, a);
    add_squares(i + step, b);
    add_squares(i + 2 * step, c);
    add_squares(i + 3 * step, d);
  }
  return hn::GetLane(hn::SumOfLanes(doubles, hn::Add(hn::Add(a, b), hn::Add(c, d))));
}

template <class T>
double unscale_run(T* data, int64_t size, float inverse_scale) {
  double sum = 0;
  for (int64_t first = 0; first < size; first += kBlock) {
    const int64_t count = std::min(kBlock, size - first);
    if (inverse_scale != 1) scale_run<false>(data + first, data + first, count, inverse_scale);
    sum += block_sum_of_squares(data + first, count);
  }
  return sum;
}

double unscale_chunk(const Run& run, int64_t first, float factor) {
  double sum = 0;
  with_element(run.destination_dtype, [&]<class T>(T) {
    sum = unscale_run(static_cast<T*>(run.destination) + first, std::min(kChunkSize, run.size - first), factor);
  });
  return sum;
}

template <class To, class From>
void scale_typed(const Run& run, int64_t first, float factor, bool accumulate) {
  auto* const to = static_cast<To*>(run.destination) + first;
  const auto* const from = static_cast<const From*>(run.source) + first;
  const int64_t size = std::min(kChunkSize, run.size - first);
  accumulate ? scale_run<true>(to, from, size, factor) : scale_run<false>(to, from, size, factor);
}

void scale_chunk(const Run& run, int64_t first, float factor, bool accumulate) {
  with_element(run.destination_dtype, [&]<class To>(To) {
    with_element(run.source_dtype, [&]<class From>(From) { scale_typed<To, From>(run, first, factor, accumulate); });
  });
}

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace isoloss::kernels::cpu {

HWY_EXPORT(unscale_chunk);
HWY_EXPORT(scale_chunk);

namespace {

// Calls body(run, the chunk's first element, its number) in the queue's threads, and returns the number of chunks.
template <class Body>
int64_t each_chunk(std::span<const Run> runs, const Queue& queue, const Body& body) {
  std::vector<int64_t> starts{0};
  int64_t elements = 0;
  for (const Run& run : runs) {
    starts.push_back(starts.back() + chunks_in(run.size));
    elements += run.size;
  }
  const int64_t chunks = starts.back();
  queue.parallel(chunks, elements / std::max<int64_t>(chunks, 1), [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const auto run = std::ranges::upper_bound(starts, chunk) - starts.begin() - 1;
      body(runs[run], (chunk - starts[run]) * kChunkSize, chunk);
    }
  });
  return chunks;
}

void unscale_check_norm(std::span<const Run> runs, Factor factor, double* scratch, double* sum_of_squares,
                        const Queue& queue) {
  const int64_t chunks = each_chunk(runs, queue, [&](const Run& run, int64_t first, int64_t chunk) {
    scratch[chunk] = HWY_DYNAMIC_DISPATCH(unscale_chunk)(run, first, factor.value());
  });
  *sum_of_squares = std::accumulate(scratch, scratch + chunks, 0.0);
}

void scale_accumulate(std::span<const Run> runs, Factor factor, bool accumulate, const Queue& queue) {
  each_chunk(runs, queue, [&](const Run& run, int64_t first, int64_t) {
    HWY_DYNAMIC_DISPATCH(scale_chunk)(run, first, factor.value(), accumulate);
  });
}

}  // namespace

MultiTensorKernels multi_tensor_kernels() {
  return {unscale_check_norm, scale_accumulate, [](const ScalerArgs& args, const Queue&) { advance_scaler(args); }};
}

}  // namespace isoloss::kernels::cpu
#endif
