#include "isoloss/kernels/torch/overlap.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace isoloss::ops {
namespace {

// From a tensor's first byte to just past its last. The CPU and all GPUs share one address space.
struct Extent {
  uintptr_t begin = 0;
  uintptr_t end = 0;
};

Extent extent_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const at::Tensor stored = stored_elements(tensor);
  if (stored.numel() == 0 || !stored.has_storage()) return {};
  int64_t elements = 1;
  for (int64_t dim = 0; dim < stored.dim(); ++dim) elements += (stored.size(dim) - 1) * stored.stride(dim);
  const auto begin = reinterpret_cast<uintptr_t>(stored.const_data_ptr());
  return {begin, begin + elements * stored.element_size()};
}

}  // namespace

// True if each stride steps over all that the smaller ones reach. at::has_internal_overlap sees only strides of 0.
bool has_distinct_elements(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) dims.emplace_back(tensor.stride(dim), tensor.size(dim));
  std::ranges::sort(dims);
  int64_t reach = 0;
  for (const auto& [stride, size] : dims) {
    if (size > 1 && stride <= reach) return false;
    reach += (size - 1) * stride;
  }
  return true;
}

at::Tensor stored_elements(const at::Tensor& tensor) {
  if (tensor.layout() == at::kStrided || tensor.is_mkldnn()) return tensor;
  return tensor.is_sparse() ? tensor._values() : tensor.values();
}

bool may_overlap(const at::Tensor& a, const at::Tensor& b) {
  const Extent first = extent_of(a);
  const Extent second = extent_of(b);
  return first.begin < second.end && second.begin < first.end;
}

std::vector<bool> may_overlap_another(at::TensorList tensors) {
  std::vector<std::pair<Extent, size_t>> extents;
  for (size_t i = 0; i < tensors.size(); ++i) extents.emplace_back(extent_of(tensors[i]), i);
  std::ranges::sort(extents, {}, [](const auto& each) { return each.first.begin; });
  std::vector<bool> overlaps(tensors.size());
  uintptr_t reach = 0;
  size_t farthest = 0;
  for (const auto& [extent, index] : extents) {
    if (extent.begin < std::min(reach, extent.end)) overlaps[index] = overlaps[farthest] = true;
    if (extent.end <= reach) continue;
    reach = extent.end;
    farthest = index;
  }
  return overlaps;
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.layout() == at::kStrided && b.layout() == at::kStrided && a.const_data_ptr() == b.const_data_ptr() &&
         a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() && a.strides() == b.strides();
}

}  // namespace isoloss::ops
