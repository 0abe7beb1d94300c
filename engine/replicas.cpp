#include "isoloss/engine/replicas.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/StringUtil.h>

#include <exception>
#include <optional>

#include "isoloss/engine/buckets.h"
#include "isoloss/kernels/torch/multi_tensor.h"

namespace isoloss::engine {
namespace {

void check_same_layout(c10d::ProcessGroup& group, const std::vector<at::Tensor>& tensors) {
  std::string layout;
  for (const at::Tensor& tensor : tensors) layout += c10::str(tensor.scalar_type(), tensor.sizes());
  TORCH_CHECK_VALUE(
      same_on_all_ranks(group, layout, tensors.empty() ? at::Device(at::kCPU) : tensors.front().device()),
      "copy_from_rank_0: all ranks must hold tensors of the same shapes and dtypes, but they differ; rank ",
      group.getRank(), " has ", tensors.size(), ": ", layout.substr(0, 200), layout.size() > 200 ? "..." : "");
}

// Moves the gradients into `flat`, times `factor`. They stay there as views, so nothing has to be copied back.
void move_gradients(const Bucket& masters, const at::Tensor& flat, double factor) {
  const std::vector<at::Tensor> views = views_of(flat, masters);
  std::vector<at::Tensor> destinations;
  std::vector<at::Tensor> sources;
  for (size_t i = 0; i < masters.size(); ++i) {
    if (masters[i].grad().defined()) {
      destinations.push_back(views[i]);
      sources.push_back(masters[i].grad().to_dense());
    } else {
      views[i].zero_();
    }
    masters[i].mutable_grad() = views[i];
  }
  ops::scale_accumulate(destinations, sources, factor, /*accumulate=*/false);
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

std::vector<at::Tensor> all_gather(c10d::ProcessGroup& group, const at::Tensor& tensor) {
  std::vector<at::Tensor> inputs{tensor};
  std::vector<std::vector<at::Tensor>> outputs(1);
  for (int rank = 0; rank < group.getSize(); ++rank) outputs[0].push_back(at::empty_like(tensor));
  group.allgather(outputs, inputs)->wait();
  return outputs[0];
}

double max_over_ranks(c10d::ProcessGroup& group, double value, at::Device device) {
  return all_reduce(group, at::full({1}, value, at::device(device).dtype(at::kDouble)), c10d::ReduceOp::MAX)
      .item<double>();
}

bool same_on_all_ranks(c10d::ProcessGroup& group, const std::string& text, at::Device device) {
  if (group.getSize() == 1) return true;
  const auto hash = static_cast<int64_t>(std::hash<std::string>{}(text) >> 1);
  return all_reduce(group, at::tensor({hash, -hash}).to(device), c10d::ReduceOp::MAX).sum().item<int64_t>() == 0;
}

void succeed_together(c10d::ProcessGroup& group, const std::string& context, at::Device device,
                      const std::function<void()>& work) {
  std::optional<std::string> failure;
  try {
    work();
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  const auto failed_rank = static_cast<int>(max_over_ranks(group, failure ? group.getRank() : -1, device));
  TORCH_CHECK(failed_rank < 0, context, ": ", failure.value_or(c10::str("it failed on rank ", failed_rank)));
}

void copy_from_rank_0(c10d::ProcessGroup& group, const std::vector<at::Tensor>& tensors, int64_t bucket_bytes) {
  if (group.getSize() == 1) return;
  check_same_layout(group, tensors);
  const c10::NoGradGuard no_grad;
  for (const Bucket& bucket : buckets_of(tensors, bucket_bytes)) {
    std::vector<at::Tensor> flat{flat_buffer(bucket)};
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

void average_gradients(c10d::ProcessGroup& group, const std::vector<at::Tensor>& masters, int64_t bucket_bytes) {
  if (group.getSize() == 1 || masters.empty()) return;
  const c10::NoGradGuard no_grad;
  // One bucket travels while the next is filled.
  std::vector<c10::intrusive_ptr<c10d::Work>> under_way;
  for (const Bucket& bucket : buckets_of(with_gradient_on_any_rank(group, masters), bucket_bytes)) {
    std::vector<at::Tensor> flat{flat_buffer(bucket)};
    move_gradients(bucket, flat[0], 1.0 / group.getSize());
    under_way.push_back(group.allreduce(flat));
  }
  for (const auto& work : under_way) work->wait();
}

}  // namespace isoloss::engine
