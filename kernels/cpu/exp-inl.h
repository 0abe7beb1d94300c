// exp and tanh on fp32 vectors. Highway compiles this once for each instruction set.
#if defined(ISOLOSS_KERNELS_CPU_EXP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ISOLOSS_KERNELS_CPU_EXP_INL_H_
#undef ISOLOSS_KERNELS_CPU_EXP_INL_H_
#else
#define ISOLOSS_KERNELS_CPU_EXP_INL_H_
#endif

#include <hwy/highway.h>

#include "isoloss/kernels/cpu/load_store-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isoloss::kernels::cpu::HWY_NAMESPACE {

// Both keep a NaN.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3  // x86 gives the second operand if one is NaN.
HWY_INLINE Floats at_least(float bound, Floats x) { return hn::Max(floats(bound), x); }
HWY_INLINE Floats at_most(float bound, Floats x) { return hn::Min(floats(bound), x); }
#else
HWY_INLINE Floats at_least(float bound, Floats x) { return hn::IfThenElse(hn::Lt(x, floats(bound)), floats(bound), x); }
HWY_INLINE Floats at_most(float bound, Floats x) { return hn::IfThenElse(hn::Gt(x, floats(bound)), floats(bound), x); }
#endif

inline constexpr float kLog2OfE = 1.44269504F;
// Adding 1.5 * 2^23 rounds to an integer n, and leaves the biased exponent of 2^n in the lowest bits.
inline constexpr float kRounder = 0x1.8p23F + 127;

// exp(x) / 2^shift, for a whole shift. The result must be a normal number, or round to 2^-127, which gives 0.
// Highway's own Exp covers the whole range, in twice the instructions.
HWY_INLINE Floats shifted_exp(Floats x, float shift) {
  const Floats rounder = floats(kRounder - shift);
  const Floats biased = hn::MulAdd(x, floats(kLog2OfE), rounder);
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, biased)));
  const Floats fraction = hn::MulAdd(x, floats(kLog2OfE), hn::Sub(rounder, biased));
  // The minimax polynomial for 2^fraction up to 1/2 that is exact at 0. Its relative error is 1.1e-7.
  Floats series = hn::MulAdd(floats(0.00132647273F), fraction, floats(0.00967151299F));
  series = hn::MulAdd(series, fraction, floats(0.0555073358F));
  series = hn::MulAdd(series, fraction, floats(0.240222424F));
  series = hn::MulAdd(series, fraction, floats(0.693147004F));
  return hn::Mul(hn::MulAdd(series, fraction, floats(1.F)), power);
}

// exp(x) for x <= 0. It is 0 where it would not be a normal number, and keeps a NaN.
HWY_INLINE Floats exp_nonpositive(Floats x) { return shifted_exp(at_least(-88.F, x), 0); }

// cap * tanh(z / cap). It is exactly the cap, or its negative, once tanh rounds to 1.
HWY_INLINE Floats softly_capped(Floats z, float cap, float inverse_cap) {
  const Floats x = hn::Mul(z, floats(inverse_cap));
  const Floats square = hn::Min(hn::Mul(x, x), floats(144.F));
  // The minimax quotient for tanh(x) / x up to 9, whose relative error is 3.2e-7 in fp32. Past that it is too large.
  Floats above = hn::MulAdd(floats(1.34198279e-8F), square, floats(2.06612676e-5F));
  Floats below = hn::MulAdd(floats(7.80473215e-7F), square, floats(3.29103874e-4F));
  above = hn::MulAdd(above, square, floats(3.49899638e-3F));
  below = hn::MulAdd(below, square, floats(2.58902069e-2F));
  above = hn::MulAdd(above, square, floats(0.133839801F));
  below = hn::MulAdd(below, square, floats(0.46717301F));
  above = hn::MulAdd(above, square, floats(1.F));
  below = hn::MulAdd(below, square, floats(1.F));
  return at_most(cap, at_least(-cap, hn::Mul(z, hn::Div(above, below))));
}

// The same for |z| <= 2 * cap, in half the instructions. The relative error is 2.8e-7 in fp32.
HWY_INLINE Floats lightly_capped(Floats z, float inverse_cap) {
  const Floats x = hn::Mul(z, floats(inverse_cap));
  const Floats square = hn::Mul(x, x);
  const Floats above = hn::MulAdd(floats(9.66757478e-4F), square, floats(0.109615274F));
  const Floats below = hn::MulAdd(floats(1.52858356e-2F), square, floats(0.442947686F));
  return hn::Mul(z, hn::Div(hn::MulAdd(above, square, floats(1.F)), hn::MulAdd(below, square, floats(1.F))));
}

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
