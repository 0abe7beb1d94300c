// The softmax of one block of adjacent logits, in fp32. Highway compiles this once for each instruction set.
#if defined(ISOLOSS_KERNELS_CPU_SOFTMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ISOLOSS_KERNELS_CPU_SOFTMAX_INL_H_
#undef ISOLOSS_KERNELS_CPU_SOFTMAX_INL_H_
#else
#define ISOLOSS_KERNELS_CPU_SOFTMAX_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "isoloss/kernels/cpu/exp-inl.h"
#include "isoloss/kernels/cpu/load_store-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isoloss::kernels::cpu::HWY_NAMESPACE {

// A block stays in L1 between its passes, and is short enough that its fp32 sum loses little.
inline constexpr int64_t kBlockVectors = 128;
inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

HWY_INLINE int64_t block_size() { return kBlockVectors * lanes(); }

// Asks for four vectors of the next block while this one is computed. They may lie outside the tensor, but a prefetch
// cannot fault.
template <class T>
HWY_INLINE void prefetch_next_block(const T* position) {
  constexpr int64_t kCacheLine = 64;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(position) + block_size() * sizeof(T);
  for (int64_t byte = 0; byte < 4 * lanes() * int64_t{sizeof(T)}; byte += kCacheLine) {
    hwy::Prefetch(reinterpret_cast<const T*>(ahead + byte));
  }
}

// Returns their end.
template <class T>
HWY_INLINE const T* prefetch_to_l2(const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i, 0, 2);
  return from + count;
}

// A maximum may miss a NaN, or be one. Either way the sum is NaN.
HWY_INLINE float block_max(const float* block, int64_t count) {
  Floats even = floats(kMinusInfinity);
  Floats odd = even;
  int64_t i = 0;
  for (; i + 4 * lanes() <= count; i += 4 * lanes()) {
    even = hn::Max(even, hn::Max(load(block + i), load(block + i + lanes())));
    odd = hn::Max(odd, hn::Max(load(block + i + 2 * lanes()), load(block + i + 3 * lanes())));
  }
  for (; i < count; i += lanes()) {
    even = hn::Max(even, load_part(block + i, std::min(lanes(), count - i), kMinusInfinity));
  }
  return hn::GetLane(hn::MaxOfLanes(kFloats, hn::Max(even, odd)));
}

template <bool kHighest>
HWY_INLINE int16_t extreme_bits(const int16_t* block, int64_t count) {
  const hn::CappedTag<int16_t, 2 * kMaxLanes> tag;
  const auto step = static_cast<int64_t>(hn::Lanes(tag));
  if (count < 2 * step)
    return kHighest ? *std::max_element(block, block + count) : *std::min_element(block, block + count);
  const auto pick = [](auto a, auto b) HWY_ATTR { return kHighest ? hn::Max(a, b) : hn::Min(a, b); };
  // The last two vectors may overlap those before.
  auto even = hn::LoadU(tag, block + count - 2 * step);
  auto odd = hn::LoadU(tag, block + count - step);
  for (int64_t i = 0; i + 2 * step < count; i += 2 * step) {
    even = pick(even, hn::LoadU(tag, block + i));
    odd = pick(odd, hn::LoadU(tag, block + i + step));
  }
  return hn::GetLane(kHighest ? hn::MaxOfLanes(tag, pick(even, odd)) : hn::MinOfLanes(tag, pick(even, odd)));
}

// 16-bit floats are compared as integers, twice as many at a time and without conversion. Their order is that of the
// integers if they are positive, and the reverse if they are negative.
template <class T>
HWY_INLINE float block_max(const T* block, int64_t count) {
  const auto* const bits = reinterpret_cast<const int16_t*>(block);
  int16_t best = extreme_bits<true>(bits, count);
  if (best < 0) best = extreme_bits<false>(bits, count);
  return load_one(reinterpret_cast<const T*>(&best));
}

// What becomes of a logit before the softmax, and the derivative of that, given the result.
struct Uncapped {
  HWY_INLINE Floats operator()(Floats z) const { return z; }
  HWY_INLINE Floats times_slope(Floats value, Floats) const { return value; }
};

struct Capped {
  float softcap;
  float inverse = 1 / softcap;

  HWY_INLINE Floats operator()(Floats z) const { return softly_capped(z, softcap, inverse); }
  // As a product of two factors, the slope is exactly 0 at the cap.
  HWY_INLINE Floats times_slope(Floats value, Floats capped) const {
    const Floats below = hn::Mul(hn::Sub(floats(softcap), capped), floats(inverse));
    return hn::Mul(value, hn::Mul(below, hn::MulAdd(capped, floats(inverse), floats(1))));
  }
};

// The sum of exp(z - max). With kKeep the terms, times their slopes, go to `kept` in the order that write_kept expects.
template <bool kKeep, class T, class Cap>
HWY_INLINE float block_sum_exp(const T* block, int64_t count, Cap cap, float block_max, float* kept) {
  const Floats max = floats(block_max);
  const auto term = [&](Floats z, int64_t i) HWY_ATTR {
    const Floats value = exp_nonpositive(hn::Sub(z, max));
    if (kKeep) store(cap.times_slope(value, z), kept + i);
    return value;
  };
  // The cap has a loop of its own. Together with the exponential, its chain is too long for the processor to overlap.
  constexpr bool kCaps = std::is_same_v<Cap, Capped>;
  HWY_ALIGN float capped[kCaps ? kBlockVectors * kMaxLanes : 1];
  for (int64_t i = 0; kCaps && i + 2 * lanes() <= count; i += 2 * lanes()) {
    const auto [a, b] = load_two(block + i);
    store_two({cap(a), cap(b)}, capped + i);
  }
  const auto two_at = [&](int64_t i) HWY_ATTR { return kCaps ? load_two(capped + i) : load_two(block + i); };

  Floats sum = floats(0);
  int64_t i = 0;
  for (; i + 4 * lanes() <= count; i += 4 * lanes()) {
    prefetch_next_block(block + i);
    const auto [a, b] = two_at(i);
    const auto [c, d] = two_at(i + 2 * lanes());
    const Floats first = hn::Add(term(a, i), term(b, i + lanes()));
    sum = hn::Add(sum, hn::Add(first, hn::Add(term(c, i + 2 * lanes()), term(d, i + 3 * lanes()))));
  }
  for (; i < count; i += lanes()) {
    const int64_t part = std::min(lanes(), count - i);
    const Floats terms = term(cap(load_part(block + i, part, kMinusInfinity)), i);
    sum = hn::Add(sum, hn::IfThenElseZero(hn::FirstN(kFloats, static_cast<size_t>(part)), terms));
  }
  return hn::GetLane(hn::SumOfLanes(kFloats, sum));
}

// The sum of share * z. Each term is scaled first, so that the sum of huge logits does not overflow, and few are added
// in a row, so that equal ones do not round the same way again and again.
template <class T>
HWY_INLINE double block_scaled_sum(const T* block, int64_t count, float block_share) {
  const Floats share = floats(block_share);
  double total = 0;
  int64_t i = 0;
  while (i < count) {
    const int64_t end = std::min(count, i + 32 * lanes());
    Floats even = floats(0);
    Floats odd = even;
    for (; i + 2 * lanes() <= end; i += 2 * lanes()) {
      const auto [a, b] = load_two(block + i);
      even = hn::MulAdd(a, share, even);
      odd = hn::MulAdd(b, share, odd);
    }
    for (; i < end; i += lanes()) even = hn::MulAdd(load_part(block + i, std::min(lanes(), end - i), 0), share, even);
    total += hn::GetLane(hn::SumOfLanes(kFloats, hn::Add(even, odd)));
  }
  return total;
}

// factor * exp(z - max) - uniform, which must not be NaN.
struct Line {
  float factor;
  float uniform;

  HWY_INLINE Floats operator()(Floats term) const { return hn::MulSub(term, floats(factor), floats(uniform)); }
};

template <class T>
HWY_INLINE void write_kept(const float* kept, int64_t count, Line line, T* out) {
  const auto value = [&](int64_t i) HWY_ATTR { return line(load(kept + i)); };
  int64_t i = 0;
  for (; i + 4 * lanes() <= count; i += 4 * lanes()) {
    store_two({value(i), value(i + lanes())}, out + i);
    store_two({value(i + 2 * lanes()), value(i + 3 * lanes())}, out + i + 2 * lanes());
  }
  for (; i < count; i += lanes()) store_part(value(i), out + i, std::min(lanes(), count - i));
}

// `out` may be the logits.
template <class T, class Cap>
HWY_INLINE void write_softmax(const T* logits, int64_t count, Cap cap, float row_max, Line line, T* out) {
  const Floats max = floats(row_max);
  const auto value = [&](Floats logit) HWY_ATTR {
    const Floats z = cap(logit);
    return cap.times_slope(line(exp_nonpositive(hn::Sub(z, max))), z);
  };
  int64_t i = 0;
  for (; i + 4 * lanes() <= count; i += 4 * lanes()) {
    prefetch_next_block(logits + i);
    const auto [a, b] = load_two(logits + i);
    const auto [c, d] = load_two(logits + i + 2 * lanes());
    store_two({value(a), value(b)}, out + i);
    store_two({value(c), value(d)}, out + i + 2 * lanes());
  }
  for (; i < count; i += lanes()) {
    const int64_t part = std::min(lanes(), count - i);
    store_part(value(load_part(logits + i, part, kMinusInfinity)), out + i, part);
  }
}

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
