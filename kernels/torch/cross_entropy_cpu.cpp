#include "isoloss/kernels/torch/cross_entropy_cpu.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "isoloss/kernels/cpu/cross_entropy.h"
#include "isoloss/kernels/torch/arguments.h"
#include "isoloss/kernels/torch/dtype.h"
#include "isoloss/kernels/torch/huge_pages.h"
#include "isoloss/kernels/torch/threads.h"

namespace isoloss::ops::cpu {
namespace {

static_assert(sizeof(kernels::SoftmaxState) == 2 * sizeof(float));

template <class Void>
kernels::StridedRows<Void> rows_of(const at::Tensor& tensor, Void* data) {
  const auto dims = static_cast<size_t>(tensor.dim());
  return {data, {tensor.sizes().data(), dims}, {tensor.strides().data(), dims}};
}

kernels::CrossEntropyArgs kernel_args(const at::Tensor& logits, const Targets& targets) {
  return {.dtype = *kernel_dtype(logits),
          .logits = rows_of(logits, logits.const_data_ptr()),
          .targets = targets.classes.data()};
}

std::vector<int64_t> loss_shape(const at::Tensor& labels, const CrossEntropyOptions& options) {
  if (options.reduction != Reduction::kNone) return {};
  std::vector<int64_t> shape = labels.sizes().vec();
  if (options.shift) shape.back() = std::max<int64_t>(shape.back() - 1, 0);
  return shape;
}

// Summed in row order by one thread, so that the result does not depend on the thread count.
at::Tensor reduce(const std::vector<double>& losses, double divisor, const at::Tensor& labels,
                  const CrossEntropyOptions& options) {
  at::Tensor loss = at::empty(loss_shape(labels, options), at::kFloat);
  float* out = loss.mutable_data_ptr<float>();
  if (options.reduction != Reduction::kNone) {
    *out = static_cast<float>(std::accumulate(losses.begin(), losses.end(), 0.0) / divisor);
    return loss;
  }
  for (int64_t row = 0; row < labels.numel(); ++row) {
    const bool predicts_nothing = options.shift && (row + 1) % labels.size(-1) == 0;
    if (!predicts_nothing) *out++ = static_cast<float>(losses[row]);
  }
  return loss;
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> cross_entropy_forward(const at::Tensor& logits, const at::Tensor& labels,
                                                         const CrossEntropyOptions& options) {
  constexpr const char* kOp = "cross_entropy";
  check_arguments(kOp, logits, labels, options);
  const Targets targets = read_targets(kOp, labels, logits.size(-1), options);
  const kernels::CrossEntropyArgs args = kernel_args(logits, targets);
  std::vector<double> losses(labels.numel());
  at::Tensor states = at::empty({labels.numel(), 2}, at::kFloat);
  auto* const row_states = static_cast<kernels::SoftmaxState*>(states.mutable_data_ptr());
  parallel_rows(labels.numel(), logits.size(-1), [&](int64_t begin, int64_t end) {
    kernels::cpu::cross_entropy_forward(args, losses.data(), row_states, begin, end);
  });
  return {reduce(losses, targets.divisor, labels, options), states};
}

at::Tensor cross_entropy_backward(const at::Tensor& upstream, const at::Tensor& states, const at::Tensor& logits,
                                  const at::Tensor& labels, const CrossEntropyOptions& options) {
  constexpr const char* kOp = "cross_entropy_backward";
  check_arguments(kOp, logits, labels, options);
  TORCH_CHECK_VALUE(upstream.scalar_type() == at::kFloat && upstream.sizes().equals(loss_shape(labels, options)), kOp,
                    ": upstream must be float32 of the loss's shape, but got ", upstream.toString(), upstream.sizes());
  TORCH_CHECK_VALUE(
      states.scalar_type() == at::kFloat && states.is_contiguous() && states.sizes().equals({labels.numel(), 2}), kOp,
      ": states must come from the forward pass, but got ", states.toString(), states.sizes());
  const Targets targets = read_targets(kOp, labels, logits.size(-1), options);
  const kernels::CrossEntropyArgs args = kernel_args(logits, targets);

  at::Tensor out = empty_on_huge_pages(logits);
  kernels::CrossEntropyGradient gradient{.out = rows_of(out, out.mutable_data_ptr())};
  at::Tensor row_scales;
  if (options.reduction == Reduction::kNone) {
    row_scales = (options.shift ? at::constant_pad_nd(upstream, {0, 1}) : upstream).contiguous();
    gradient.row_scales = row_scales.const_data_ptr<float>();
  } else {
    gradient.scale = *upstream.const_data_ptr<float>() / targets.divisor;
  }
  const auto* const row_states = static_cast<const kernels::SoftmaxState*>(states.const_data_ptr());
  parallel_rows(labels.numel(), logits.size(-1), [&](int64_t begin, int64_t end) {
    kernels::cpu::cross_entropy_backward(args, row_states, gradient, begin, end);
  });
  return out;
}

at::Tensor cross_entropy_and_grad(const at::Tensor& out, double grad_scale, const at::Tensor& logits,
                                  const at::Tensor& labels, const CrossEntropyOptions& options) {
  constexpr const char* kOp = "cross_entropy_and_grad";
  check_arguments(kOp, logits, labels, options);
  check_out(kOp, logits, out);
  const Targets targets = read_targets(kOp, labels, logits.size(-1), options);
  // A graph that saved `out` must raise in its backward pass, not use the new values.
  out.unsafeGetTensorImpl()->bump_version();
  const kernels::CrossEntropyGradient gradient{.out = rows_of(out, out.mutable_data_ptr()),
                                               .scale = grad_scale / targets.divisor};
  const kernels::CrossEntropyArgs args = kernel_args(logits, targets);
  std::vector<double> losses(labels.numel());
  parallel_rows(labels.numel(), logits.size(-1), [&](int64_t begin, int64_t end) {
    kernels::cpu::cross_entropy_and_grad(args, losses.data(), gradient, begin, end);
  });
  return reduce(losses, targets.divisor, labels, options);
}

}  // namespace isoloss::ops::cpu
