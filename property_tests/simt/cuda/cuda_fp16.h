#pragma once

// NOLINTBEGIN(readability-identifier-naming)
#include "../simt.h"

enum class __half : uint16_t {};

struct __half2 {
  __half x, y;
};

inline __half __ushort_as_half(uint16_t bits) { return __half{bits}; }
inline uint16_t __half_as_ushort(__half value) { return static_cast<uint16_t>(value); }
inline float __half2float(__half value) { return isoloss::simt::from_float16(__half_as_ushort(value)); }

inline __half2 __floats2half2_rn(float x, float y) {
  return {__half{isoloss::simt::to_float16(x)}, __half{isoloss::simt::to_float16(y)}};
}
// NOLINTEND(readability-identifier-naming)
