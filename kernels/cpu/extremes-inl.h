// The highest and the lowest of adjacent logits. Highway compiles this once for each instruction set.
#if defined(ISOLOSS_KERNELS_CPU_EXTREMES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ISOLOSS_KERNELS_CPU_EXTREMES_INL_H_
#undef ISOLOSS_KERNELS_CPU_EXTREMES_INL_H_
#else
#define ISOLOSS_KERNELS_CPU_EXTREMES_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "isoloss/kernels/cpu/load_store-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isoloss::kernels::cpu::HWY_NAMESPACE {

template <bool kHighest, class Lane>
HWY_INLINE Lane extreme(const Lane* block, int64_t count) {
  const hn::CappedTag<Lane, kMaxLanes * sizeof(float) / sizeof(Lane)> tag;
  const auto step = static_cast<int64_t>(hn::Lanes(tag));
  if (count < 4 * step)
    return kHighest ? *std::max_element(block, block + count) : *std::min_element(block, block + count);
  const auto pick = [](auto a, auto b) HWY_ATTR { return kHighest ? hn::Max(a, b) : hn::Min(a, b); };
  const auto of_two = [&](int64_t i)
                          HWY_ATTR { return pick(hn::LoadU(tag, block + i), hn::LoadU(tag, block + i + step)); };
  // The last four vectors may overlap those before.
  auto even = of_two(count - 4 * step);
  auto odd = of_two(count - 2 * step);
  for (int64_t i = 0; i + 4 * step < count; i += 4 * step) {
    even = pick(even, of_two(i));
    odd = pick(odd, of_two(i + 2 * step));
  }
  return hn::GetLane(kHighest ? hn::MaxOfLanes(tag, pick(even, odd)) : hn::MinOfLanes(tag, pick(even, odd)));
}

// An extreme may miss a NaN, or be one. Either way the block's sum is NaN.
HWY_INLINE float block_max(const float* block, int64_t count) { return extreme<true>(block, count); }
HWY_INLINE float block_min(const float* block, int64_t count) { return extreme<false>(block, count); }

// 16-bit floats are compared as integers, twice as many at a time and without conversion. The highest signed integer is
// the maximum unless all are negative, and the highest unsigned one is the minimum unless all are positive. In both of
// those cases the answer is the number nearest to 0, which is the lowest integer.
template <class Bits, class T>
HWY_INLINE float extreme_by_bits(const T* block, int64_t count) {
  const auto* const bits = reinterpret_cast<const Bits*>(block);
  Bits best = extreme<true>(bits, count);
  const bool is_negative = static_cast<int16_t>(best) < 0;
  if (is_negative == std::is_signed_v<Bits>) best = extreme<false>(bits, count);
  return load_one(reinterpret_cast<const T*>(&best));
}

template <class T>
HWY_INLINE float block_max(const T* block, int64_t count) {
  return extreme_by_bits<int16_t>(block, count);
}

template <class T>
HWY_INLINE float block_min(const T* block, int64_t count) {
  return extreme_by_bits<uint16_t>(block, count);
}

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
