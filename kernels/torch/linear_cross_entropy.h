#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "isoloss/kernels/torch/cross_entropy.h"

namespace isoloss::ops {

struct Chunking {
  // The most rows whose logits exist at once. With 0, a quarter of them, within 8 to 256 MiB.
  int64_t rows = 0;
  // Of the matrix products, and so of the logits: float32 or the inputs' own dtype. By default the latter on a GPU and
  // for bf16 on a CPU with bf16 instructions.
  std::optional<at::ScalarType> product_dtype;
};

// cross_entropy(hidden @ head_weight^T + bias, labels) for hidden [..., H], head_weight [V, H] and bias [V], a chunk of
// rows at a time. Gradients are summed over the chunks in fp32, and rounded after the upstream factor.
at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& head_weight, const at::Tensor& labels,
                                const std::optional<at::Tensor>& bias = std::nullopt,
                                const CrossEntropyOptions& options = {}, const Chunking& chunking = {});

}  // namespace isoloss::ops
