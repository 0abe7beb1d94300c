#pragma once

#include <cstdint>

#include "isoloss/kernels/portable.h"

namespace isoloss::kernels {

enum class Dtype : uint8_t { kFloat32, kBfloat16, kFloat16 };

// Bit patterns only: all arithmetic is done in fp32.
enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Calls `body` with a value of the element type.
template <class Body>
void with_element(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kBfloat16:
      return body(Bfloat16{});
    case Dtype::kFloat16:
      return body(Float16{});
  }
}

inline constexpr int kMaxDims = 6;

// Where the items of a strided array lie, when they are numbered in row-major order. It holds no pointer, so that it
// can be the argument of a CUDA kernel.
struct Layout {
  int dims = 0;
  int64_t sizes[kMaxDims] = {};
  int64_t strides[kMaxDims] = {};

  // Adds an inner dimension, merged with the one before where their strides allow. False if there is no room.
  [[nodiscard]] bool append(int64_t size, int64_t stride) {
    if (size == 1) return true;
    if (dims > 0 && strides[dims - 1] == size * stride) {
      size *= sizes[--dims];
    } else if (dims == kMaxDims) {
      return false;
    }
    sizes[dims] = size;
    strides[dims++] = stride;
    return true;
  }

  ISOLOSS_PORTABLE int64_t offset(int64_t index) const {
    int64_t elements = 0;
    for (int dim = dims - 1; dim > 0; --dim) {
      const int64_t outer = index / sizes[dim];
      elements += (index - outer * sizes[dim]) * strides[dim];
      index = outer;
    }
    return elements + index * strides[0];
  }
};

template <class T>
struct Row {
  T* data;
  int64_t size;
  int64_t stride;
};

// Borrowed memory of shape [..., V], seen as rows of V elements. Strides count elements.
template <class Void>
struct StridedRows {
  Void* data = nullptr;
  Layout starts;
  int64_t size = 0;
  int64_t stride = 1;

  template <class T>
  ISOLOSS_PORTABLE Row<T> row(int64_t index) const {
    return {static_cast<T*>(data) + starts.offset(index), size, stride};
  }
};

using InputRows = StridedRows<const void>;
using OutputRows = StridedRows<void>;

}  // namespace isoloss::kernels
