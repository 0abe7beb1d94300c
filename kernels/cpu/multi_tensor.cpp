#include "isoloss/kernels/cpu/multi_tensor.h"

#include <algorithm>
#include <cstdint>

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

template <class To, class From>
void scale_chunk(const Chunk& chunk, float scale, bool accumulate) {
  auto* const to = static_cast<To*>(chunk.destination);
  const auto* const from = static_cast<const From*>(chunk.source);
  if (accumulate) return scale_run<true>(to, from, chunk.size, scale);
  scale_run<false>(to, from, chunk.size, scale);
}

void unscale_chunks(std::span<const Chunk> chunks, float inverse_scale, double* sums_of_squares) {
  for (const Chunk& chunk : chunks) {
    with_element(chunk.destination_dtype, [&]<class T>(T) {
      *sums_of_squares++ = unscale_run(static_cast<T*>(chunk.destination), chunk.size, inverse_scale);
    });
  }
}

void scale_chunks(std::span<const Chunk> chunks, float scale, bool accumulate) {
  for (const Chunk& chunk : chunks) {
    with_element(chunk.destination_dtype, [&]<class To>(To) {
      with_element(chunk.source_dtype, [&]<class From>(From) { scale_chunk<To, From>(chunk, scale, accumulate); });
    });
  }
}

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace isoloss::kernels::cpu {

HWY_EXPORT(unscale_chunks);
HWY_EXPORT(scale_chunks);

void unscale_check_norm(std::span<const Chunk> chunks, float inverse_scale, double* sums_of_squares) {
  HWY_DYNAMIC_DISPATCH(unscale_chunks)(chunks, inverse_scale, sums_of_squares);
}

void scale_accumulate(std::span<const Chunk> chunks, float scale, bool accumulate) {
  HWY_DYNAMIC_DISPATCH(scale_chunks)(chunks, scale, accumulate);
}

}  // namespace isoloss::kernels::cpu
#endif
