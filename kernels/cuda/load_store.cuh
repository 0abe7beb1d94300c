#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "isoloss/kernels/rows.h"

// Between fp32 registers and fp32, bf16 or fp16 memory: one element, or a vector of 16 bytes. Rounding is to nearest.
namespace isoloss::kernels::cuda {

using Vector = uint4;

template <class T>
inline constexpr int kPerVector = sizeof(Vector) / sizeof(T);

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(Bfloat16 value) { return __uint_as_float(static_cast<uint32_t>(value) << 16); }
__device__ __forceinline__ float widen(Float16 value) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(value)));
}

// Two 16-bit elements in one instruction. The first is the low half.
__device__ __forceinline__ uint32_t narrow_two(float first, float second, Bfloat16) {
  const __nv_bfloat162 both = __floats2bfloat162_rn(first, second);
  return __bfloat16_as_ushort(both.x) | uint32_t{__bfloat16_as_ushort(both.y)} << 16;
}

__device__ __forceinline__ uint32_t narrow_two(float first, float second, Float16) {
  const __half2 both = __floats2half2_rn(first, second);
  return __half_as_ushort(both.x) | uint32_t{__half_as_ushort(both.y)} << 16;
}

template <class T>
__device__ __forceinline__ T narrow(float value) {
  if constexpr (sizeof(T) == 4) {
    return value;
  } else {
    return static_cast<T>(narrow_two(value, 0, T{}));
  }
}

// Fills kPerVector<T> values.
template <class T>
__device__ __forceinline__ void widen_vector(Vector bits, float* values) {
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      values[i] = __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, Bfloat16>) {
      values[2 * i] = __uint_as_float(words[i] << 16);
      values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000U);
    } else {
      values[2 * i] = widen(static_cast<T>(words[i] & 0xffff));
      values[2 * i + 1] = widen(static_cast<T>(words[i] >> 16));
    }
  }
}

template <class T>
__device__ __forceinline__ Vector narrow_vector(const float* values) {
  const auto word = [&](int i) {
    if constexpr (sizeof(T) == 4) {
      return __float_as_uint(values[i]);
    } else {
      return narrow_two(values[2 * i], values[2 * i + 1], T{});
    }
  };
  return {word(0), word(1), word(2), word(3)};
}

__device__ __forceinline__ bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Vector) == 0;
}

// A row as a few elements up to the first multiple of 16 bytes, whole groups from there on, and a few more elements.
// So an odd length, which leaves most rows misaligned, costs no more than two short ends.
struct Peeled {
  int64_t head;
  int64_t groups;
  int64_t group_size;
  int64_t size;

  // Shares the elements outside the groups among the block's threads.
  template <class Visit>
  __device__ __forceinline__ void each_end(Visit visit) const {
    const int64_t body = groups * group_size;
    for (int64_t i = threadIdx.x; i < size - body; i += blockDim.x) visit(i < head ? i : i + body);
  }
};

// A row with gaps is all ends.
template <class T>
__device__ __forceinline__ Peeled peel(Row<T> row, int group_size) {
  const auto head = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(row.data) % sizeof(Vector) / sizeof(T));
  if (row.stride != 1 || head > row.size) return {row.size, 0, group_size, row.size};
  return {head, (row.size - head) / group_size, group_size, row.size};
}

}  // namespace isoloss::kernels::cuda
