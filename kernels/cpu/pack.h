#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Both kernels work in the calling thread and move bytes, so they serve every dtype and keep every bit.
namespace isoloss::kernels::cpu {

struct StridedLayout {
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;  // in elements; 0 repeats an element
  int64_t element_bytes = 0;
};

// Writes the elements of `source` to `packed` in row-major order. One read and one write of each, in runs as long as
// the trailing dimensions are dense.
void pack(const std::byte* source, const StridedLayout& layout, std::byte* packed);

// The reverse. The elements of `destination` must not overlap.
void unpack(const std::byte* packed, const StridedLayout& layout, std::byte* destination);

}  // namespace isoloss::kernels::cpu
