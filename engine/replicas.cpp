#include "isoloss/engine/replicas.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/util/StringUtil.h>

#include <cstdint>
#include <map>
#include <string>

namespace isoloss::engine {
namespace {

// Tensors that travel as one flat buffer.
using Bucket = std::vector<at::Tensor>;

std::map<at::ScalarType, Bucket> buckets_by_dtype(const std::vector<at::Tensor>& tensors) {
  std::map<at::ScalarType, Bucket> buckets;
  for (const at::Tensor& tensor : tensors) buckets[tensor.scalar_type()].push_back(tensor);
  return buckets;
}

// Views of consecutive parts of `flat`, shaped like the bucket's tensors.
std::vector<at::Tensor> views_of(const at::Tensor& flat, const Bucket& bucket) {
  std::vector<at::Tensor> views;
  int64_t offset = 0;
  for (const at::Tensor& tensor : bucket) {
    views.push_back(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
    offset += tensor.numel();
  }
  return views;
}

at::Tensor zero_buffer(const Bucket& bucket, at::ScalarType dtype) {
  int64_t size = 0;
  for (const at::Tensor& tensor : bucket) size += tensor.numel();
  return at::zeros({size}, bucket.front().options().dtype(dtype));
}

// Gloo aborts and NCCL hangs on buffers of unequal size, so the ranks first compare a hash of a fixed size.
void check_same_layout(c10d::ProcessGroup& group, const std::vector<at::Tensor>& tensors) {
  std::string layout;
  for (const at::Tensor& tensor : tensors) layout += c10::str(tensor.scalar_type(), tensor.sizes());
  const auto hash = static_cast<int64_t>(std::hash<std::string>{}(layout) >> 1);
  const at::Device device = tensors.empty() ? at::Device(at::kCPU) : tensors.front().device();
  const at::Tensor bounds = all_reduce(group, at::tensor({hash, -hash}).to(device), c10d::ReduceOp::MAX);
  TORCH_CHECK_VALUE(
      bounds.sum().item<int64_t>() == 0,
      "copy_from_rank_0: all ranks must hold tensors of the same shapes and dtypes, but they differ; rank ",
      group.getRank(), " has ", tensors.size(), ": ", layout.substr(0, 200), layout.size() > 200 ? "..." : "");
}

std::vector<at::Tensor> with_gradient_on_any_rank(c10d::ProcessGroup& group,
                                                  const std::vector<at::Tensor>& parameters) {
  std::vector<int32_t> here;
  for (const at::Tensor& parameter : parameters) here.push_back(parameter.grad().defined());
  const at::Tensor anywhere = all_reduce(group, at::tensor(here).to(parameters.front().device())).cpu();

  std::vector<at::Tensor> used;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (anywhere.const_data_ptr<int32_t>()[i] > 0) used.push_back(parameters[i]);
  }
  return used;
}

}  // namespace

at::Tensor all_reduce(c10d::ProcessGroup& group, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  std::vector<at::Tensor> tensors{tensor};
  c10d::AllreduceOptions options;
  options.reduceOp = op;
  group.allreduce(tensors, options)->wait();
  return tensor;
}

void copy_from_rank_0(c10d::ProcessGroup& group, const std::vector<at::Tensor>& tensors) {
  if (group.getSize() == 1) return;
  check_same_layout(group, tensors);
  const c10::NoGradGuard no_grad;
  for (const auto& [dtype, bucket] : buckets_by_dtype(tensors)) {
    std::vector<at::Tensor> flat{zero_buffer(bucket, dtype)};
    const std::vector<at::Tensor> views = views_of(flat[0], bucket);
    if (group.getRank() == 0) {
      for (size_t i = 0; i < bucket.size(); ++i) views[i].copy_(bucket[i]);
    }
    group.broadcast(flat)->wait();
    if (group.getRank() != 0) {
      for (size_t i = 0; i < bucket.size(); ++i) bucket[i].copy_(views[i]);
    }
  }
}

void average_gradients(c10d::ProcessGroup& group, const std::vector<at::Tensor>& parameters) {
  if (group.getSize() == 1 || parameters.empty()) return;
  const c10::NoGradGuard no_grad;
  for (const auto& [dtype, bucket] : buckets_by_dtype(with_gradient_on_any_rank(group, parameters))) {
    const at::Tensor flat = zero_buffer(bucket, c10::promoteTypes(dtype, at::kFloat));
    const std::vector<at::Tensor> views = views_of(flat, bucket);
    for (size_t i = 0; i < bucket.size(); ++i) {
      if (bucket[i].grad().defined()) views[i].copy_(bucket[i].grad().to_dense());
    }
    all_reduce(group, flat).div_(group.getSize());
    for (size_t i = 0; i < bucket.size(); ++i) {
      at::Tensor& gradient = bucket[i].mutable_grad();
      if (!gradient.defined() || gradient.layout() != at::kStrided) gradient = at::empty_like(bucket[i]);
      gradient.copy_(views[i]);
    }
  }
}

}  // namespace isoloss::engine
