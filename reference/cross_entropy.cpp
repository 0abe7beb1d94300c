#include "isoloss/reference/cross_entropy.h"

#include <ATen/ATen.h>

namespace isoloss::reference {

at::Tensor token_losses(const at::Tensor& logits, const at::Tensor& labels, int64_t ignore_index) {
  const at::Tensor ignored = labels == ignore_index;
  const at::Tensor chosen = logits.gather(-1, labels.masked_fill(ignored, 0).unsqueeze(-1)).squeeze(-1);
  return (logits.logsumexp(-1) - chosen).masked_fill(ignored, 0);
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& labels, int64_t ignore_index) {
  return token_losses(logits, labels, ignore_index).sum() / (labels != ignore_index).sum().clamp_min(1);
}

at::Tensor next_token_losses(const at::Tensor& logits, const at::Tensor& labels, double label_smoothing) {
  const at::Tensor z = logits.slice(1, 0, -1);
  const at::Tensor y = labels.slice(1, 1);
  if (label_smoothing == 0) return token_losses(z, y);
  const at::Tensor uniform = (z.logsumexp(-1) - z.mean(-1)).masked_fill(y == kNoTarget, 0);
  return (1 - label_smoothing) * token_losses(z, y) + label_smoothing * uniform;
}

}  // namespace isoloss::reference
