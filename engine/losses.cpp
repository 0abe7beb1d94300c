#include "isoloss/engine/losses.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "isoloss/kernels/torch/checks.h"
#include "isoloss/kernels/torch/cross_entropy.h"
#include "isoloss/kernels/torch/devices.h"

namespace isoloss::engine {
namespace {

void check_tokens(const char* op, const at::Tensor& logits, const at::Tensor& labels) {
  ops::check_labelled(op, {"logits", logits}, labels);
  TORCH_CHECK_VALUE(logits.size(-1) > 0, op, ": logits must have the shape [..., V] with V > 0, but got ",
                    logits.sizes());
}

bool has_kernel(const at::Tensor& logits, const TokenLossOptions& options) {
  const at::ScalarType dtype = logits.scalar_type();
  const bool is_half = dtype == at::kBFloat16 || dtype == at::kHalf;
  return ops::has_kernels(logits.device()) && (dtype == at::kFloat || (is_half && options.compute_fp32_loss));
}

// Worth waiting for: on a GPU, a bad label would trip an assertion that ends the process's use of the device.
void check_range(const char* op, const at::Tensor& labels, int64_t classes, int64_t ignore_index) {
  const at::Tensor outside = labels.masked_select((labels.lt(0) | labels.ge(classes)) & labels.ne(ignore_index));
  TORCH_CHECK_INDEX(outside.numel() == 0, op, ": labels must be in [0, ", classes, ") or equal ", ignore_index,
                    ", but one is ", outside[0].item<int64_t>());
}

// In float64, in the labels' shape, and 0 where there is no target.
at::Tensor weights_of(const char* op, const at::Tensor& labels, const at::Tensor& class_weights, int64_t ignore_index) {
  ops::check_kind(op, {"labels", labels, ops::Kind::kLabels});
  ops::check_kind(op, {"class_weights", class_weights});
  ops::check_same_device(op, {"class_weights", class_weights}, {"labels", labels});
  TORCH_CHECK_VALUE(class_weights.dim() == 1 && class_weights.numel() > 0, op,
                    ": class_weights must have the shape [C], but got ", class_weights.sizes());
  ops::check_not_negative(op, "each of class_weights", class_weights.min().item<double>());
  check_range(op, labels, class_weights.size(0), ignore_index);
  const at::Tensor is_target = labels.ne(ignore_index);
  return class_weights.detach().to(at::kDouble).take(labels * is_target) * is_target;
}

at::Tensor aten_token_losses(const char* op, const at::Tensor& logits, const at::Tensor& labels,
                             const TokenLossOptions& options) {
  const int64_t vocab_size = logits.size(-1);
  check_range(op, labels, vocab_size, options.ignore_index);
  const at::Tensor ignored = labels.eq(options.ignore_index);
  const at::ScalarType dtype =
      options.compute_fp32_loss ? at::promote_types(logits.scalar_type(), at::kFloat) : logits.scalar_type();
  // As in the kernel, NaN in a row without a target must not reach the gradient.
  const at::Tensor log_probs = logits.masked_fill(ignored.unsqueeze(-1), 0).log_softmax(-1, dtype);
  return at::nll_loss(log_probs.reshape({labels.numel(), vocab_size}), labels.flatten(), {}, at::Reduction::None,
                      options.ignore_index)
      .view(labels.sizes());
}

}  // namespace

int64_t causal_lm_targets(const at::Tensor& labels, int64_t ignore_index) {
  TORCH_CHECK_VALUE(labels.dim() >= 1, "causal_lm_targets: labels must have shape [..., T], but are a scalar");
  return labels.slice(-1, 1).ne(ignore_index).sum().item<int64_t>();
}

Loss causal_lm_loss(const at::Tensor& logits, const at::Tensor& labels, const TokenLossOptions& options) {
  constexpr const char* kOp = "causal_lm_loss";
  check_tokens(kOp, logits, labels);
  TORCH_CHECK_VALUE(logits.dim() > 1, kOp, ": logits must have the shape [..., T, V], but got ", logits.sizes());
  const int64_t targets = causal_lm_targets(labels, options.ignore_index);
  if (has_kernel(logits, options)) {
    return {ops::cross_entropy(logits, labels, {.ignore_index = options.ignore_index, .shift = true}), targets};
  }
  const at::Tensor losses = aten_token_losses(kOp, logits.slice(-2, 0, -1), labels.slice(-1, 1), options);
  return {losses.sum() / std::max<int64_t>(targets, 1), targets};
}

at::Tensor token_log_probs(const at::Tensor& logits, const at::Tensor& labels, const TokenLossOptions& options) {
  constexpr const char* kOp = "token_log_probs";
  check_tokens(kOp, logits, labels);
  if (!has_kernel(logits, options)) return -aten_token_losses(kOp, logits, labels, options);
  return ops::token_log_probs(logits, labels, options.ignore_index);
}

double class_weight_sum(const at::Tensor& labels, const at::Tensor& class_weights, int64_t ignore_index) {
  return weights_of("class_weight_sum", labels, class_weights, ignore_index).sum().item<double>();
}

Loss classification_loss(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& class_weights,
                         const TokenLossOptions& options) {
  constexpr const char* kOp = "classification_loss";
  check_tokens(kOp, logits, labels);
  const at::Tensor weights = weights_of(kOp, labels, class_weights, options.ignore_index);
  TORCH_CHECK_VALUE(class_weights.size(0) == logits.size(-1), kOp, ": class_weights must have one value for each of ",
                    logits.size(-1), " classes, but has ", class_weights.size(0));
  const auto sum = weights.sum().item<double>();
  const at::Tensor losses = -token_log_probs(logits, labels, options);
  return {.mean = (losses * (weights / (sum > 0 ? sum : 1)).to(losses.scalar_type())).sum(),
          .targets = labels.ne(options.ignore_index).sum().item<int64_t>(),
          .weight_sum = sum};
}

}  // namespace isoloss::engine
