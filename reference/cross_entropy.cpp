#include "isoloss/reference/cross_entropy.h"

#include <ATen/ATen.h>

namespace isoloss::reference {

at::Tensor token_losses(const at::Tensor& logits, const at::Tensor& labels, int64_t ignore_index) {
  const at::Tensor ignored = labels == ignore_index;
  const at::Tensor chosen = logits.gather(-1, labels.masked_fill(ignored, 0).unsqueeze(-1)).squeeze(-1);
  return (logits.logsumexp(-1) - chosen).masked_fill(ignored, 0);
}

at::Tensor token_losses(const at::Tensor& logits, const at::Tensor& labels, const LossOptions& options) {
  const at::Tensor ignored = labels == options.ignore_index;
  const at::Tensor classes = labels.masked_fill(ignored, 0);
  const at::Tensor z = options.softcap == 0 ? logits : options.softcap * (logits / options.softcap).tanh();
  const at::Tensor weight = options.weight.defined() ? options.weight : at::ones({z.size(-1)}, z.options());
  const at::Tensor lse = z.logsumexp(-1);
  at::Tensor losses = (1 - options.label_smoothing) * weight.take(classes) * token_losses(z, classes, -1);
  if (options.label_smoothing != 0) losses += options.label_smoothing * (weight * (lse.unsqueeze(-1) - z)).mean(-1);
  return (losses + options.z_loss * lse.square()).masked_fill(ignored, 0);
}

at::Tensor target_weight(const at::Tensor& labels, const LossOptions& options) {
  const at::Tensor classes = labels.masked_select(labels != options.ignore_index);
  return (options.weight.defined() ? options.weight.take(classes) : at::ones_like(classes)).sum(at::kDouble);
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
