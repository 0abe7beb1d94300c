#pragma once

#include <cstdint>

#include "isoloss/kernels/rows.h"

namespace isoloss::kernels::cpu {

// Bit patterns only: all arithmetic is done on fp32 vectors.
enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// One row of StridedRows, with its element type.
template <class T>
struct Row {
  T* data;
  int64_t size;
  int64_t stride;
};

template <class T, class Void>
Row<T> row_at(const StridedRows<Void>& rows, int64_t row) {
  return {static_cast<T*>(rows.data) + rows.offset(row), rows.sizes.back(), rows.strides.back()};
}

}  // namespace isoloss::kernels::cpu
