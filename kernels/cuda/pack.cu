// Bytes move in the widest unit, up to 16, that divides the dense runs, the strides and both addresses.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "isoloss/kernels/backend.h"
#include "isoloss/kernels/cuda/launch.cuh"

namespace isoloss::kernels::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;

struct Copy {
  const std::byte* from;
  std::byte* to;
  bool packs;     // or else `to` is the strided side
  Layout layout;  // of the units on the strided side, with strides in bytes
  int64_t units;
};

template <class Unit>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ Copy copy) {
  const int64_t first = int64_t{blockIdx.x} * kInFlight * kThreads + threadIdx.x;
  const auto offset = [&](int64_t unit, bool strided) {
    return strided ? copy.layout.offset(unit) : unit * int64_t{sizeof(Unit)};
  };
  Unit units[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t at = first + i * kThreads;
    if (at < copy.units) units[i] = *reinterpret_cast<const Unit*>(copy.from + offset(at, copy.packs));
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t at = first + i * kThreads;
    if (at < copy.units) *reinterpret_cast<Unit*>(copy.to + offset(at, !copy.packs)) = units[i];
  }
}

void launch_copy(Copy copy, const StridedLayout& strided, const Queue& queue) {
  if (std::ranges::count(strided.sizes, 0) > 0) return;
  size_t outer = strided.sizes.size();
  int64_t run = 1;
  while (outer > 0 && (strided.sizes[outer - 1] == 1 || strided.strides[outer - 1] == run)) {
    run *= strided.sizes[--outer];
  }
  int64_t bytes = run *= strided.element_bytes;
  uintptr_t multiples =
      sizeof(uint4) | run | reinterpret_cast<uintptr_t>(copy.from) | reinterpret_cast<uintptr_t>(copy.to);
  bool fits = true;
  for (size_t dim = 0; dim < outer; ++dim) {
    if (strided.sizes[dim] > 1) multiples |= strided.strides[dim] * strided.element_bytes;
    fits = fits && copy.layout.append(strided.sizes[dim], strided.strides[dim] * strided.element_bytes);
    bytes *= strided.sizes[dim];
  }
  const auto unit = static_cast<int64_t>(multiples & -multiples);

  if (fits && copy.layout.append(run / unit, unit)) {
    copy.units = bytes / unit;
    const auto kernel = unit == 16  ? copy_kernel<uint4>
                        : unit == 8 ? copy_kernel<uint64_t>
                        : unit == 4 ? copy_kernel<uint32_t>
                        : unit == 2 ? copy_kernel<uint16_t>
                                    : copy_kernel<uint8_t>;
    return launch(kernel, {(copy.units - 1) / (kInFlight * kThreads) + 1, kThreads, 0}, queue, copy);
  }
  // Too many dimensions for one launch.
  const int64_t strided_step = strided.strides[0] * strided.element_bytes;
  const int64_t packed_step = bytes / strided.sizes[0];
  for (int64_t i = 0; i < strided.sizes[0]; ++i) {
    launch_copy({copy.from + i * (copy.packs ? strided_step : packed_step),
                 copy.to + i * (copy.packs ? packed_step : strided_step), copy.packs},
                {strided.sizes.subspan(1), strided.strides.subspan(1), strided.element_bytes}, queue);
  }
}

void pack(const std::byte* source, const StridedLayout& layout, std::byte* packed, const Queue& queue) {
  launch_copy({source, packed, true}, layout, queue);
}

void unpack(const std::byte* packed, const StridedLayout& layout, std::byte* destination, const Queue& queue) {
  launch_copy({packed, destination, false}, layout, queue);
}

}  // namespace

PackKernels pack_kernels() { return {pack, unpack}; }

}  // namespace isoloss::kernels::cuda
