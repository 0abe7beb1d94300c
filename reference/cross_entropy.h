#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace isoloss::reference {

inline constexpr int64_t kNoTarget = -100;

// logsumexp(z) - z[y] for logits [..., V] and labels [...], and 0 where the label is `ignore_index`.
// Like all of the reference it computes in the dtype that it is given, and autograd gives the gradient.
at::Tensor token_losses(const at::Tensor& logits, const at::Tensor& labels, int64_t ignore_index = kNoTarget);

struct LossOptions {
  at::Tensor weight;  // [V], or undefined
  double label_smoothing = 0;
  double z_loss = 0;
  double softcap = 0;  // 0 for none
  int64_t ignore_index = kNoTarget;
};

// The same with class weights and smoothing as in torch.nn.functional.cross_entropy, after the softcap, and with
// z_loss * logsumexp^2 added for each target.
at::Tensor token_losses(const at::Tensor& logits, const at::Tensor& labels, const LossOptions& options);

// What their mean divides by: the sum of the targets' weights.
at::Tensor target_weight(const at::Tensor& labels, const LossOptions& options);

// The mean of the token losses over the targets, and 0 if there is none.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& labels, int64_t ignore_index = kNoTarget);

// The token losses [B, T - 1] when position t of logits [B, T, V] predicts label t + 1. Label smoothing moves that
// share of each target to a uniform distribution.
at::Tensor next_token_losses(const at::Tensor& logits, const at::Tensor& labels, double label_smoothing = 0);

}  // namespace isoloss::reference
