#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "isoloss/kernels/queue.h"

namespace isoloss::kernels {

// In host memory.
struct StridedLayout {
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;  // in elements; 0 repeats an element
  int64_t element_bytes = 0;
};

// Both move bytes, so they serve every dtype and keep every bit: one read and one write of each, in runs as long as the
// trailing dimensions are dense.
struct PackKernels {
  // Writes the elements of `source` to `packed` in row-major order.
  void (*pack)(const std::byte* source, const StridedLayout&, std::byte* packed, const Queue&);
  // The reverse. The elements of `destination` must not overlap.
  void (*unpack)(const std::byte* packed, const StridedLayout&, std::byte* destination, const Queue&);
};

}  // namespace isoloss::kernels
