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

// exp(x) = power * 2^fraction, with |fraction| <= 1/2.
struct Reduced {
  Floats power;
  Floats fraction;
};

// For x <= 0. The power is 0 where it would not be a normal number, and NaN gives a fraction of NaN.
HWY_INLINE Reduced reduce(Floats x) {
  const Floats lowest = floats(-88.F);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
  x = hn::Max(lowest, x);  // x86 gives the second operand if one is NaN.
#else
  x = hn::IfThenElse(hn::Lt(x, lowest), lowest, x);
#endif
  // Adding 1.5 * 2^23 rounds to an integer n, and leaves the biased exponent of 2^n in the lowest bits.
  const Floats rounder = floats(0x1.8p23F + 127);
  const Floats log2_e = floats(1.44269504F);
  const Floats biased = hn::MulAdd(x, log2_e, rounder);
  return {hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, biased))),
          hn::MulAdd(x, log2_e, hn::Sub(rounder, biased))};
}

// exp(x) for x <= 0. Highway's own Exp covers the whole range, in twice the instructions.
HWY_INLINE Floats exp_nonpositive(Floats x) {
  const auto [power, fraction] = reduce(x);
  // The minimax polynomial that is exact at 0. Its relative error is 1.1e-7.
  Floats series = hn::MulAdd(floats(0.00132647273F), fraction, floats(0.00967151299F));
  series = hn::MulAdd(series, fraction, floats(0.0555073358F));
  series = hn::MulAdd(series, fraction, floats(0.240222424F));
  series = hn::MulAdd(series, fraction, floats(0.693147004F));
  return hn::Mul(hn::MulAdd(series, fraction, floats(1.F)), power);
}

// Through exp(-2|x|) - 1, which keeps its relative accuracy near 0.
HWY_INLINE Floats hyperbolic_tangent(Floats x) {
  const auto [power, fraction] = reduce(hn::Mul(hn::Abs(x), floats(-2.F)));
  // The Taylor series of 2^fraction - 1.
  Floats series = hn::MulAdd(floats(1.52527338e-5F), fraction, floats(1.54035304e-4F));
  series = hn::MulAdd(series, fraction, floats(1.33335581e-3F));
  series = hn::MulAdd(series, fraction, floats(9.61812911e-3F));
  series = hn::MulAdd(series, fraction, floats(5.55041087e-2F));
  series = hn::MulAdd(series, fraction, floats(0.240226507F));
  series = hn::MulAdd(series, fraction, floats(0.693147181F));
  const Floats less_one = hn::MulAdd(hn::Mul(series, fraction), power, hn::Sub(power, floats(1.F)));
  return hn::CopySign(hn::Div(less_one, hn::Add(less_one, floats(2.F))), x);
}

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
