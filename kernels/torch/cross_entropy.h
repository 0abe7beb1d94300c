#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace isoloss::ops {

enum class Reduction { kNone, kSum, kMean };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::kMean;
  // Position t of logits [..., T, V] predicts label t + 1. Unreduced losses then have the shape [..., T - 1].
  bool shift = false;
  // One number that replaces the mean's divisor, such as the count of targets in the whole step.
  std::optional<at::Tensor> normalizer;
  // [V]. As in Torch, the mean then divides by the sum of the targets' weights.
  std::optional<at::Tensor> weight;
  double label_smoothing = 0;
  double z_loss = 0;              // each target adds z_loss * logsumexp^2
  std::optional<double> softcap;  // c: a logit z is first replaced by c * tanh(z / c)
  // For cross_entropy: the backward pass writes the gradient over the logits.
  bool inplace_backward = false;
};

// The fp32 loss of fp32, bf16 or fp16 logits [..., V], with any strides, against int64 labels [...]. The mean of no
// targets is 0. The gradient is written in the backward pass, so it is rounded once, after the upstream factor.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& labels, const CrossEntropyOptions& options = {});

struct LossAndGradient {
  at::Tensor loss;
  at::Tensor gradient;
};

// The loss, and the gradient of `grad_scale` times its sum, in one read and one write and without autograd.
// The gradient goes to `out` if that is given; it may be the logits.
LossAndGradient cross_entropy_and_grad(const at::Tensor& logits, const at::Tensor& labels,
                                       const CrossEntropyOptions& options = {}, double grad_scale = 1.0,
                                       const std::optional<at::Tensor>& out = std::nullopt);

// z[y] - logsumexp(z) in fp32 for each position, with a gradient, and 0 where the label is `ignore_index`.
at::Tensor token_log_probs(const at::Tensor& logits, const at::Tensor& labels, int64_t ignore_index = -100);

}  // namespace isoloss::ops
