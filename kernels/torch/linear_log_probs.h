#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "isoloss/kernels/torch/linear_cross_entropy.h"

namespace isoloss::ops {

// Both have the labels' shape, are fp32, have a gradient, and are 0 where the label is -100.
struct TokenPolicy {
  at::Tensor log_probs;
  at::Tensor entropy;
};

// Under softmax((hidden @ head_weight^T + bias) / temperature), a chunk of rows at a time.
TokenPolicy linear_token_log_probs(const at::Tensor& hidden, const at::Tensor& head_weight, const at::Tensor& labels,
                                   const std::optional<at::Tensor>& bias = std::nullopt, double temperature = 1,
                                   const Chunking& chunking = {});

}  // namespace isoloss::ops
