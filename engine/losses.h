#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace isoloss::engine {

inline constexpr int64_t kNoTarget = -100;

// A micro-batch's unscaled loss: the mean over its targets, and how many there are.
struct Loss {
  at::Tensor mean;
  int64_t targets = 0;
};

// The number of targets in unshifted labels [..., T]. The first label of a row is none, since nothing predicts it.
int64_t causal_lm_targets(const at::Tensor& labels);

// The cross-entropy when position t of logits [..., T, V] predicts label t + 1. It is fp32 for fp32, bf16 and fp16
// logits, and 0 without a target.
Loss causal_lm_loss(const at::Tensor& logits, const at::Tensor& labels);

}  // namespace isoloss::engine
