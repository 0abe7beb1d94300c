#pragma once

// NOLINTBEGIN(readability-identifier-naming)
#include "../simt.h"

enum class __nv_bfloat16 : uint16_t {};

struct __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return static_cast<uint16_t>(value); }

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {__nv_bfloat16{isoloss::simt::to_bfloat16(x)}, __nv_bfloat16{isoloss::simt::to_bfloat16(y)}};
}
// NOLINTEND(readability-identifier-naming)
