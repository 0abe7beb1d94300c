#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace isoloss::kernels {

enum class Dtype { kFloat32, kBfloat16, kFloat16 };

// Borrowed memory of shape [..., V], seen as rows of V elements and numbered in row-major order. Strides count
// elements.
template <class Void>
struct StridedRows {
  Void* data = nullptr;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;

  int64_t offset(int64_t row) const {
    int64_t elements = 0;
    for (size_t dim = sizes.size() - 1; dim-- > 0;) {
      elements += row % sizes[dim] * strides[dim];
      row /= sizes[dim];
    }
    return elements;
  }
};

using InputRows = StridedRows<const void>;
using OutputRows = StridedRows<void>;

}  // namespace isoloss::kernels
