#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "simt.h"

// Torch's, which round to nearest even as CUDA's do.
namespace isoloss::simt {

uint16_t to_bfloat16(float value) { return c10::BFloat16(value).x; }
uint16_t to_float16(float value) { return c10::Half(value).x; }
float from_float16(uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }

}  // namespace isoloss::simt
