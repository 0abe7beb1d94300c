// The softmax of one row, in fp32. Highway compiles this once for each instruction set.
#if defined(ISOLOSS_KERNELS_CPU_SOFTMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ISOLOSS_KERNELS_CPU_SOFTMAX_INL_H_
#undef ISOLOSS_KERNELS_CPU_SOFTMAX_INL_H_
#else
#define ISOLOSS_KERNELS_CPU_SOFTMAX_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "isoloss/kernels/cpu/load_store-inl.h"
#include "isoloss/kernels/cross_entropy_args.h"

HWY_BEFORE_NAMESPACE();
namespace isoloss::kernels::cpu::HWY_NAMESPACE {

// A block stays in L1 between its two passes, and is short enough that its fp32 sum loses little.
inline constexpr int64_t kBlockVectors = 64;
inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// exp(x) for x <= 0, and 0 where that is not a normal number. NaN gives NaN. Highway's own Exp covers the whole range,
// at the price of more instructions.
HWY_INLINE Floats exp_nonpositive(Floats x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, and leaves the biased exponent of 2^n in the lowest bits.
  const Floats rounder = floats(0x1.8p23f + 127);
  const Floats biased = hn::MulAdd(x, floats(1.44269504f), rounder);
  const Floats n = hn::Sub(biased, rounder);
  // ln 2 in two parts, the first so short that its product with n is exact without a fused multiply-add.
  const Floats r = hn::NegMulAdd(n, floats(1.42860682e-6f), hn::NegMulAdd(n, floats(0x1.62e4p-1f), x));
  // For |r| <= ln(2) / 2, the Taylor series is off by less than 1e-8.
  Floats series = hn::MulAdd(floats(1.f / 5040), r, floats(1.f / 720));
  series = hn::MulAdd(series, r, floats(1.f / 120));
  series = hn::MulAdd(series, r, floats(1.f / 24));
  series = hn::MulAdd(series, r, floats(1.f / 6));
  series = hn::MulAdd(series, r, floats(1.f / 2));
  series = hn::MulAdd(series, r, floats(1.f));
  series = hn::MulAdd(series, r, floats(1.f));
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, biased)));
  return hn::IfThenZeroElse(hn::Lt(x, floats(-87.f)), hn::Mul(series, power));
}

// Asks for the next block while this one is computed. The address may lie outside the tensor: a prefetch cannot fault.
template <class T>
HWY_INLINE void prefetch_next_block(const T* position) {
  hwy::Prefetch(
      reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(position) + kBlockVectors * lanes() * sizeof(T)));
}

template <class T>
HWY_INLINE float block_max(const T* block, int64_t count) {
  Floats even = floats(kMinusInfinity);
  Floats odd = even;
  int64_t i = 0;
  for (; i + 2 * lanes() <= count; i += 2 * lanes()) {
    even = hn::Max(even, load(block + i));
    odd = hn::Max(odd, load(block + i + lanes()));
  }
  for (; i < count; i += lanes()) {
    even = hn::Max(even, load_part(block + i, std::min(lanes(), count - i), kMinusInfinity));
  }
  return hn::GetLane(hn::MaxOfLanes(kFloats, hn::Max(even, odd)));
}

template <class T>
HWY_INLINE float block_sum_exp(const T* block, int64_t count, Floats max) {
  Floats even = floats(0);
  Floats odd = even;
  int64_t i = 0;
  for (; i + 2 * lanes() <= count; i += 2 * lanes()) {
    prefetch_next_block(block + i);
    even = hn::Add(even, exp_nonpositive(hn::Sub(load(block + i), max)));
    odd = hn::Add(odd, exp_nonpositive(hn::Sub(load(block + i + lanes()), max)));
  }
  for (; i < count; i += lanes()) {
    const Floats rest = load_part(block + i, std::min(lanes(), count - i), kMinusInfinity);
    even = hn::Add(even, exp_nonpositive(hn::Sub(rest, max)));
  }
  return hn::GetLane(hn::SumOfLanes(kFloats, hn::Add(even, odd)));
}

// Online softmax by blocks, in one read of memory. The maximum may miss a NaN, but the sum cannot.
template <class T>
SoftmaxState softmax_state(Row<const T> logits) {
  T buffer[kBlockVectors * kMaxLanes];
  // Finite, so that a leading block of -inf adds 0 and not NaN.
  float max = std::numeric_limits<float>::lowest();
  double sum = 0;
  for (int64_t first = 0; first < logits.size; first += kBlockVectors * lanes()) {
    const int64_t count = std::min(kBlockVectors * lanes(), logits.size - first);
    const T* block = dense_block(logits, first, count, buffer);
    if (const float higher = block_max(block, count); higher > max) {
      if (sum != 0) sum *= std::exp(static_cast<double>(max) - higher);
      max = higher;
    }
    sum += block_sum_exp(block, count, floats(max));
  }
  return {max, static_cast<float>(sum)};
}

// Writes scale * softmax(logits), rounded once. `out` may be the logits.
template <class T>
void write_softmax(Row<const T> logits, SoftmaxState state, double scale, Row<T> out) {
  T buffer[kBlockVectors * kMaxLanes];
  const Floats max = floats(state.max);
  const Floats factor = floats(static_cast<float>(scale / state.sum));
  for (int64_t first = 0; first < logits.size; first += kBlockVectors * lanes()) {
    const int64_t count = std::min(kBlockVectors * lanes(), logits.size - first);
    const T* from = dense_block(logits, first, count, buffer);
    T* to = out.stride == 1 ? out.data + first : buffer;
    int64_t i = 0;
    for (; i + lanes() <= count; i += lanes()) {
      prefetch_next_block(from + i);
      store(hn::Mul(exp_nonpositive(hn::Sub(load(from + i), max)), factor), to + i);
    }
    if (i < count) {
      const Floats rest = load_part(from + i, count - i, kMinusInfinity);
      store_part(hn::Mul(exp_nonpositive(hn::Sub(rest, max)), factor), to + i, count - i);
    }
    if (out.stride != 1) {
      for (i = 0; i < count; ++i) out.data[(first + i) * out.stride] = buffer[i];
    }
  }
}

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
