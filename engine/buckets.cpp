#include "isoloss/engine/buckets.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>

namespace isoloss::engine {
namespace {

// Each tensor starts at a multiple of 16 bytes, so that one of an odd size leaves the kernels their vector loads.
int64_t padded_size(const at::Tensor& tensor) {
  const int64_t unit = std::max<int64_t>(1, 16 / tensor.element_size());
  return (tensor.numel() + unit - 1) / unit * unit;
}

}  // namespace

std::vector<Bucket> buckets_of(const std::vector<at::Tensor>& tensors, int64_t max_bytes) {
  struct Open {
    size_t index = 0;
    int64_t bytes = 0;
  };
  std::vector<Bucket> buckets;
  std::map<at::ScalarType, Open> open;
  for (const at::Tensor& tensor : tensors) {
    const int64_t bytes = padded_size(tensor) * tensor.element_size();
    const auto [entry, is_first] = open.try_emplace(tensor.scalar_type());
    Open& current = entry->second;
    if (is_first || current.bytes + bytes > max_bytes) {
      current = {.index = buckets.size()};
      buckets.emplace_back();
    }
    buckets[current.index].push_back(tensor);
    current.bytes += bytes;
  }
  return buckets;
}

at::Tensor flat_buffer(const Bucket& bucket) {
  int64_t size = 0;
  for (const at::Tensor& tensor : bucket) size += padded_size(tensor);
  return at::empty({size}, bucket.front().options());
}

std::vector<at::Tensor> views_of(const at::Tensor& flat, const Bucket& bucket) {
  std::vector<at::Tensor> views;
  int64_t offset = 0;
  for (const at::Tensor& tensor : bucket) {
    views.push_back(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
    offset += padded_size(tensor);
  }
  return views;
}

}  // namespace isoloss::engine
