#include <algorithm>
#include <cstring>
#include <type_traits>
#include <vector>

#include "isoloss/kernels/backend.h"

namespace isoloss::kernels::cpu {
namespace {

// Calls `copy(strided_offset, packed_offset, bytes)` for each dense run, where the first `outer` dimensions count runs.
template <typename Bytes, typename Copy>
void walk(const StridedLayout& layout, size_t outer, Bytes run, Copy copy) {
  if (outer == 0) return copy(0, 0, run);
  const int64_t length = layout.sizes[outer - 1];
  const int64_t step = layout.strides[outer - 1] * layout.element_bytes;
  std::vector<int64_t> index(outer - 1);
  for (int64_t row = 0, packed = 0;; packed += length * run) {
    for (int64_t i = 0; i < length; ++i) copy(row + i * step, packed + i * run, run);
    size_t d = index.size();
    for (; d > 0 && ++index[d - 1] == layout.sizes[d - 1]; --d) {
      index[d - 1] = 0;
      row -= (layout.sizes[d - 1] - 1) * layout.strides[d - 1] * layout.element_bytes;
    }
    if (d == 0) return;
    row += layout.strides[d - 1] * layout.element_bytes;
  }
}

template <typename Copy>
void for_each_run(const StridedLayout& layout, Copy copy) {
  if (std::ranges::count(layout.sizes, 0) > 0) return;
  size_t outer = layout.sizes.size();
  int64_t elements = 1;
  while (outer > 0 && (layout.sizes[outer - 1] == 1 || layout.strides[outer - 1] == elements)) {
    elements *= layout.sizes[--outer];
  }
  // A memcpy of a known small size is one load and one store instead of a call.
  switch (const int64_t run = elements * layout.element_bytes) {
    case 1:
      return walk(layout, outer, std::integral_constant<int64_t, 1>{}, copy);
    case 2:
      return walk(layout, outer, std::integral_constant<int64_t, 2>{}, copy);
    case 4:
      return walk(layout, outer, std::integral_constant<int64_t, 4>{}, copy);
    case 8:
      return walk(layout, outer, std::integral_constant<int64_t, 8>{}, copy);
    default:
      return walk(layout, outer, run, copy);
  }
}

void pack(const std::byte* source, const StridedLayout& layout, std::byte* packed, const Queue&) {
  for_each_run(layout, [=](int64_t from, int64_t to, auto bytes) { std::memcpy(packed + to, source + from, bytes); });
}

void unpack(const std::byte* packed, const StridedLayout& layout, std::byte* destination, const Queue&) {
  for_each_run(layout,
               [=](int64_t to, int64_t from, auto bytes) { std::memcpy(destination + to, packed + from, bytes); });
}

}  // namespace

PackKernels pack_kernels() { return {pack, unpack}; }

}  // namespace isoloss::kernels::cpu
