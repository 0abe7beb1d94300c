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

}  // namespace isoloss::ops
