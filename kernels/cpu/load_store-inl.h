// Moves fp32 vectors from and to fp32, bf16 and fp16 memory. Highway compiles this once for each instruction set.
#if defined(ISOLOSS_KERNELS_CPU_LOAD_STORE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ISOLOSS_KERNELS_CPU_LOAD_STORE_INL_H_
#undef ISOLOSS_KERNELS_CPU_LOAD_STORE_INL_H_
#else
#define ISOLOSS_KERNELS_CPU_LOAD_STORE_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "isoloss/kernels/rows.h"

HWY_BEFORE_NAMESPACE();
namespace isoloss::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr int64_t kMaxLanes = 16;
using FloatTag = hn::CappedTag<float, kMaxLanes>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<hn::RebindToSigned<FloatTag>>;
inline constexpr FloatTag kFloats;
inline constexpr hn::RebindToSigned<FloatTag> kInts;
inline constexpr hn::Rebind<uint16_t, FloatTag> kHalves;

HWY_INLINE int64_t lanes() { return static_cast<int64_t>(hn::Lanes(kFloats)); }
HWY_INLINE Floats floats(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Ints ints(int32_t value) { return hn::Set(kInts, value); }

HWY_INLINE Ints load_halves(const void* from) {
  return hn::PromoteTo(kInts, hn::LoadU(kHalves, static_cast<const uint16_t*>(from)));
}

HWY_INLINE void store_halves(Ints bits, void* to) {
  hn::StoreU(hn::DemoteTo(kHalves, bits), kHalves, static_cast<uint16_t*>(to));
}

// Adds what makes a truncation of the lowest bits round to nearest, and ties to even. A carry rightly moves on into the
// exponent.
template <int kBits>
HWY_INLINE Ints rounded_up(Ints bits) {
  const Ints odd = hn::And(hn::ShiftRight<kBits>(bits), ints(1));
  return hn::Add(hn::Add(bits, odd), ints((1 << (kBits - 1)) - 1));
}

template <int kBits>
HWY_INLINE Ints round_off(Ints bits) {
  const hn::RebindToUnsigned<FloatTag> tag;
  return hn::BitCast(kInts, hn::ShiftRight<kBits>(hn::BitCast(tag, rounded_up<kBits>(bits))));
}

HWY_INLINE Floats load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kFloats, to); }

HWY_INLINE Floats load(const Bfloat16* from) { return hn::BitCast(kFloats, hn::ShiftLeft<16>(load_halves(from))); }

// Highway 1.0's own demotion truncates.
HWY_INLINE void store(Floats values, Bfloat16* to) {
  const Ints rounded = round_off<16>(hn::BitCast(kInts, values));
  store_halves(hn::IfThenElse(hn::RebindMask(kInts, hn::IsNaN(values)), ints(0x7fc0), rounded), to);
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)

inline constexpr hn::Rebind<hwy::float16_t, FloatTag> kFloat16s;

HWY_INLINE Floats load(const Float16* from) {
  return hn::PromoteTo(kFloats, hn::LoadU(kFloat16s, reinterpret_cast<const hwy::float16_t*>(from)));
}

HWY_INLINE void store(Floats values, Float16* to) {
  hn::StoreU(hn::DemoteTo(kFloat16s, values), kFloat16s, reinterpret_cast<hwy::float16_t*>(to));
}

#else  // Without the instruction, Highway truncates and knows neither infinity nor NaN.

inline constexpr int32_t kExponentBiasGap = (127 - 15) << 23;

HWY_INLINE Floats load(const Float16* from) {
  const Ints bits = load_halves(from);
  const Ints magnitude = hn::And(bits, ints(0x7fff));
  const Ints normal = hn::Add(hn::ShiftLeft<13>(magnitude), ints(kExponentBiasGap));
  const Ints subnormal = hn::BitCast(kInts, hn::Mul(hn::ConvertTo(kFloats, magnitude), floats(0x1p-24f)));
  Ints wide = hn::IfThenElse(hn::Lt(magnitude, ints(0x0400)), subnormal, normal);
  wide = hn::IfThenElse(hn::Lt(magnitude, ints(0x7c00)), wide, hn::Or(normal, ints(0x7f800000)));
  return hn::BitCast(kFloats, hn::Or(wide, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
}

HWY_INLINE void store(Floats values, Float16* to) {
  const Floats magnitude = hn::Abs(values);
  const Ints normal = round_off<13>(hn::Sub(hn::BitCast(kInts, magnitude), ints(kExponentBiasGap)));
  // Floats just above 0.5 are 2^-24 apart, as fp16 subnormals are, so the addition does the rounding.
  const Ints subnormal = hn::And(hn::BitCast(kInts, hn::Add(magnitude, floats(0.5f))), ints(0x07ff));
  Ints bits = hn::Min(normal, ints(0x7c00));
  bits = hn::IfThenElse(hn::RebindMask(kInts, hn::Lt(magnitude, floats(0x1p-14f))), subnormal, bits);
  bits = hn::IfThenElse(hn::RebindMask(kInts, hn::IsNaN(values)), ints(0x7e00), bits);
  store_halves(hn::Or(bits, hn::And(hn::ShiftRight<16>(hn::BitCast(kInts, values)), ints(0x8000))), to);
}

#endif

// Two vectors of adjacent elements, in an order that only store_two undoes.
struct Two {
  Floats a;
  Floats b;
};

template <class T>
HWY_INLINE Two load_two(const T* from) {
  return {load(from), load(from + lanes())};
}

// No value may be NaN.
template <class T>
HWY_INLINE void store_two(Two values, T* to) {
  store(values.a, to);
  store(values.b, to + lanes());
}

// A 32-bit lane holds two bf16 numbers. Taking them as the even and the odd elements needs no move across lanes.
HWY_INLINE Two load_two(const Bfloat16* from) {
  const Ints both = hn::LoadU(kInts, reinterpret_cast<const int32_t*>(from));
  return {hn::BitCast(kFloats, hn::ShiftLeft<16>(both)), hn::BitCast(kFloats, hn::And(both, ints(-0x10000)))};
}

HWY_INLINE void store_two(Two values, Bfloat16* to) {
  const Ints low = round_off<16>(hn::BitCast(kInts, values.a));
  const Ints high = rounded_up<16>(hn::BitCast(kInts, values.b));
#if HWY_TARGET == HWY_AVX2  // One instruction for two, which AVX-512 merges by itself.
  const Ints both{_mm256_blend_epi16(low.raw, high.raw, 0xaa)};
#else
  const Ints both = hn::Or(low, hn::And(high, ints(-0x10000)));
#endif
  hn::StoreU(both, kInts, reinterpret_cast<int32_t*>(to));
}

// Reads `count` <= lanes() elements and touches nothing past them. The other lanes hold `padding`.
template <class T>
HWY_INLINE Floats load_part(const T* from, int64_t count, float padding) {
  T buffer[kMaxLanes] = {};
  for (int64_t i = 0; i < count; ++i) buffer[i] = from[i];
  return hn::IfThenElse(hn::FirstN(kFloats, static_cast<size_t>(count)), load(buffer), floats(padding));
}

template <class T>
HWY_INLINE void store_part(Floats values, T* to, int64_t count) {
  T buffer[kMaxLanes];
  store(values, buffer);
  for (int64_t i = 0; i < count; ++i) to[i] = buffer[i];
}

template <class T>
HWY_INLINE float load_one(const T* from) {
  return hn::GetLane(load_part(from, 1, 0));
}

template <class T>
HWY_INLINE int64_t elements_before_boundary(const T* address, size_t bytes) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(address) % bytes / sizeof(T));
}

// A long row is written past the cache, which spares reading the memory that it replaces.
template <class T>
void write_zeros(Row<T> out) {
  constexpr int64_t kLine = 64 / sizeof(T);
  int64_t done = 0;
  if (out.stride == 1 && out.size >= 64 * kLine) {
    const int64_t head = elements_before_boundary(out.data, 64);
    const int64_t body = (out.size - head) / kLine * kLine;
    std::fill_n(out.data, head, T{});
    auto* const to = reinterpret_cast<float*>(out.data + head);
    for (int64_t i = 0; i < body / kLine * 16; i += lanes()) hn::Stream(floats(0), kFloats, to + i);
    hwy::FlushStream();
    done = head + body;
  }
  for (; done < out.size; ++done) out.data[done * out.stride] = T{};
}

// Elements [first, first + count) side by side: where they lie if the row is dense, and otherwise copied to `buffer`.
template <class T>
HWY_INLINE const T* dense_block(Row<const T> row, int64_t first, int64_t count, T* buffer) {
  if (row.stride == 1) return row.data + first;
  for (int64_t i = 0; i < count; ++i) buffer[i] = row.data[(first + i) * row.stride];
  return buffer;
}

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
