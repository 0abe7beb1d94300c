#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

// Every loss has the option `compute_fp32_loss`. On, its arithmetic and its result are fp32 (float64 for float64
// inputs). Off, they have the dtype of the model's output, which loses digits in bf16 and fp16.
namespace isoloss::engine {

inline constexpr int64_t kNoTarget = -100;

// A micro-batch's unscaled loss: the mean over its targets, and how many there are. Without a target the mean is 0, and
// so is its gradient.
struct Loss {
  at::Tensor mean;
  int64_t targets = 0;
  std::optional<double> weight_sum;  // of the targets, in a weighted mean

  double divisor() const { return weight_sum.value_or(static_cast<double>(targets)); }
};

struct TokenLossOptions {
  int64_t ignore_index = kNoTarget;
  bool compute_fp32_loss = true;
};

// The number of targets in unshifted labels [..., T]. The first label of a row is none, since nothing predicts it.
int64_t causal_lm_targets(const at::Tensor& labels, int64_t ignore_index = kNoTarget);

// The cross-entropy when position t of logits [..., T, V] predicts label t + 1.
Loss causal_lm_loss(const at::Tensor& logits, const at::Tensor& labels, const TokenLossOptions& options = {});

// z[y] - logsumexp(z) for logits [..., V] and labels [...], without a shift, and 0 where there is no target.
at::Tensor token_log_probs(const at::Tensor& logits, const at::Tensor& labels, const TokenLossOptions& options = {});

// The sum of class_weights [C] over the labels [...] that are targets.
double class_weight_sum(const at::Tensor& labels, const at::Tensor& class_weights, int64_t ignore_index = kNoTarget);

// The cross-entropy of logits [..., C] and labels [...], without a shift, as a mean in which each target has its
// class's weight. It serves for a class of each sequence, and for a class of each token.
Loss classification_loss(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& class_weights,
                         const TokenLossOptions& options = {});

}  // namespace isoloss::engine
