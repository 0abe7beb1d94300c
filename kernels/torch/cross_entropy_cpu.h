#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "isoloss/kernels/torch/cross_entropy.h"

// The CPU implementations of the registered ops: from tensors to the raw kernels, on Torch's threads.
namespace isoloss::ops::cpu {

// The loss, and each row's softmax state as an fp32 tensor [rows, 2].
std::tuple<at::Tensor, at::Tensor> cross_entropy_forward(const at::Tensor& logits, const at::Tensor& labels,
                                                         const CrossEntropyOptions& options);

at::Tensor cross_entropy_backward(const at::Tensor& upstream, const at::Tensor& states, const at::Tensor& logits,
                                  const at::Tensor& labels, const CrossEntropyOptions& options);

// Returns the loss.
at::Tensor cross_entropy_and_grad(const at::Tensor& out, double grad_scale, const at::Tensor& logits,
                                  const at::Tensor& labels, const CrossEntropyOptions& options);

}  // namespace isoloss::ops::cpu
