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
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "isoloss/kernels/cpu/exp-inl.h"
#include "isoloss/kernels/cpu/extremes-inl.h"
#include "isoloss/kernels/cpu/load_store-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isoloss::kernels::cpu::HWY_NAMESPACE {

// A block stays in L1 between its passes, and is short enough that its fp32 sum loses little.
inline constexpr int64_t kBlockVectors = 128;
inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

HWY_INLINE int64_t block_size() { return kBlockVectors * lanes(); }

// Asks for four vectors of a later block while this one is computed. They may lie outside the tensor, but a prefetch
// cannot fault.
template <class T>
HWY_INLINE void prefetch_later_block(const T* position) {
  constexpr int64_t kCacheLine = 64;
  constexpr int64_t kBlocksAhead = 3;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(position) + kBlocksAhead * block_size() * sizeof(T);
  for (int64_t byte = 0; byte < 4 * lanes() * int64_t{sizeof(T)}; byte += kCacheLine) {
    hwy::Prefetch(reinterpret_cast<const T*>(ahead + byte));
  }
}

// What becomes of a logit before the softmax, and the derivative of that, given the result. `light` gives a cheaper
// form, which holds for logits up to `light_limit` in size.
struct Uncapped {
  HWY_INLINE Floats operator()(Floats z) const { return z; }
  HWY_INLINE Floats times_slope(Floats value, Floats) const { return value; }
  Uncapped light() const { return {}; }
  float light_limit() const { return -kMinusInfinity; }
};

struct LightlyCapped {
  float inverse;

  HWY_INLINE Floats operator()(Floats z) const { return lightly_capped(z, inverse); }
  HWY_INLINE Floats times_slope(Floats value, Floats capped) const {
    const Floats ratio = hn::Mul(capped, floats(inverse));
    return hn::Mul(value, hn::NegMulAdd(ratio, ratio, floats(1)));
  }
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
  LightlyCapped light() const { return {inverse}; }
  float light_limit() const { return 2 * softcap; }
};

// factor * term - uniform, which must not be NaN.
struct Line {
  float factor;
  float uniform;

  HWY_INLINE Floats operator()(Floats term) const { return hn::MulSub(term, floats(factor), floats(uniform)); }
};

// What becomes of a block's terms after they are summed. They come as two vectors, or as a part of one.
struct DropTerms {
  HWY_INLINE void take(int64_t, Two) const {}
  HWY_INLINE void take(int64_t, Floats, int64_t) const {}
};

// Each new term takes the place of an earlier row's, whose gradient goes to `out` unless that is null. Writing mostly
// waits for the cache and the exponential for its own long chain, so together they take little longer than one of them.
template <class T>
struct KeepTerms {
  float* kept;
  Line line;
  T* out;

  HWY_INLINE void write_two(int64_t i) const {
    store_two({line(load(kept + i)), line(load(kept + i + lanes()))}, out + i);
  }
  HWY_INLINE void write_part(int64_t i, int64_t count) const { store_part(line(load(kept + i)), out + i, count); }

  HWY_INLINE void take(int64_t i, Two terms) const {
    if (out) write_two(i);
    store_two(terms, kept + i);
  }

  HWY_INLINE void take(int64_t i, Floats terms, int64_t count) const {
    if (out) write_part(i, count);
    store(terms, kept + i);
  }

  // For when no row follows. It cuts the block as block_sum_exp does.
  HWY_INLINE void write_all(int64_t count) const {
    int64_t i = 0;
    for (; i + 4 * lanes() <= count; i += 4 * lanes()) {
      write_two(i);
      write_two(i + 2 * lanes());
    }
    for (; i < count; i += lanes()) write_part(i, std::min(lanes(), count - i));
  }
};

// The sum of exp(cap(z)). `terms` takes each term times its slope.
template <class T, class Cap, class Exp, class Terms>
HWY_INLINE float block_sum_exp(const T* block, int64_t count, Cap cap, Exp exp, Terms terms) {
  // The cap has a loop of its own. Together with the exponential, its chain is too long for the processor to overlap.
  constexpr bool kCaps = !std::is_same_v<Cap, Uncapped>;
  HWY_ALIGN float capped[kCaps ? kBlockVectors * kMaxLanes : 1];
  for (int64_t i = 0; kCaps && i + 2 * lanes() <= count; i += 2 * lanes()) {
    const auto [a, b] = load_two(block + i);
    store_two({cap(a), cap(b)}, capped + i);
  }
  const auto two_at = [&](int64_t i) HWY_ATTR { return kCaps ? load_two(capped + i) : load_two(block + i); };

  Floats sum = floats(0);
  int64_t i = 0;
  for (; i + 4 * lanes() <= count; i += 4 * lanes()) {
    prefetch_later_block(block + i);
    const auto [a, b] = two_at(i);
    const auto [c, d] = two_at(i + 2 * lanes());
    const Two first{exp(a), exp(b)};
    const Two second{exp(c), exp(d)};
    sum = hn::Add(sum, hn::Add(hn::Add(first.a, first.b), hn::Add(second.a, second.b)));
    terms.take(i, {cap.times_slope(first.a, a), cap.times_slope(first.b, b)});
    terms.take(i + 2 * lanes(), {cap.times_slope(second.a, c), cap.times_slope(second.b, d)});
  }
  for (; i < count; i += lanes()) {
    const int64_t part = std::min(lanes(), count - i);
    const Floats z = cap(load_part(block + i, part, 0));
    const Floats term = hn::IfThenElseZero(hn::FirstN(kFloats, static_cast<size_t>(part)), exp(z));
    sum = hn::Add(sum, term);
    terms.take(i, cap.times_slope(term, z), part);
  }
  return hn::GetLane(hn::SumOfLanes(kFloats, sum));
}

// A block's terms are unit * exp(z - max).
struct TermScale {
  float max;
  float unit;
};

// The sum of exp(cap(z) - max) over a row's blocks so far.
//
// Most blocks lie near enough to the maximum that no term underflows. These need neither a clamp nor the subtraction of
// the maximum, since the exponential takes off a whole power of two for free.
template <class Cap>
class OnlineSum {
 public:
  HWY_INLINE explicit OnlineSum(Cap cap) : cap_(cap), max_(hn::GetLane(cap(floats(highest_)))) {}

  float max() const { return max_; }
  float sum() const { return static_cast<float>(sum_); }

  template <class T, class Terms>
  HWY_INLINE TermScale add(const T* block, int64_t count, Terms terms) {
    if (const float highest = block_max(block, count); highest > highest_) raise_to(highest);
    if (block_min(block, count) >= least_near_) {
      const auto exp = [shift = shift_](Floats z) HWY_ATTR { return shifted_exp(z, shift); };
      sum_ += double{block_sum_exp(block, count, cap_.light(), exp, terms)} / unit_;
      return {max_, unit_};
    }
    const auto exp = [max = max_](Floats z) HWY_ATTR { return exp_nonpositive(hn::Sub(z, floats(max))); };
    sum_ += block_sum_exp(block, count, cap_, exp, terms);
    return {max_, 1};
  }

 private:
  // The shift must be exact beside the rounder, and exp(-86) is still a normal number.
  static constexpr float kMostShifted = 65536;
  static constexpr float kNear = 86;
  static constexpr float kNever = std::numeric_limits<float>::quiet_NaN();

  HWY_INLINE void raise_to(float highest) {
    const float max = hn::GetLane(cap_(floats(highest)));
    if (sum_ != 0) sum_ *= std::exp(double{max_} - max);
    highest_ = highest;
    max_ = max;
    // Without a fused multiply-add, the error of the shifted exponential would grow with the logits' size.
    const bool can_shift = HWY_NATIVE_FMA && std::abs(highest) <= std::min(kMostShifted, cap_.light_limit());
    least_near_ = can_shift ? std::max(highest - kNear, -cap_.light_limit()) : kNever;
    if (!can_shift) return;
    shift_ = std::floor(max * kLog2OfE);
    // Measured by the same arithmetic as the terms, so that the maximum counts as exactly 1 and no loss is negative.
    unit_ = hn::GetLane(shifted_exp(cap_.light()(floats(highest)), shift_));
  }

  Cap cap_;
  // Finite, so that logits of -inf add 0 to the sum and not NaN.
  float highest_ = std::numeric_limits<float>::lowest();
  float max_;  // `highest_`, capped
  double sum_ = 0;
  float least_near_ = kNever;
  float shift_ = 0;
  float unit_ = 1;
};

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
    prefetch_later_block(logits + i);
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
