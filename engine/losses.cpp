#include "isoloss/engine/losses.h"

#include "isoloss/kernels/torch/cross_entropy.h"

namespace isoloss::engine {

int64_t causal_lm_targets(const at::Tensor& labels) {
  TORCH_CHECK_VALUE(labels.dim() >= 1, "causal_lm_targets: labels must have shape [..., T], but are a scalar");
  return labels.slice(-1, 1).ne(kNoTarget).sum().item<int64_t>();
}

Loss causal_lm_loss(const at::Tensor& logits, const at::Tensor& labels) {
  return {.mean = ops::cross_entropy(logits, labels, {.ignore_index = kNoTarget, .shift = true}),
          .targets = causal_lm_targets(labels)};
}

}  // namespace isoloss::engine
