#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace isoloss::ops {

// The backward pass of an op that found its gradient beforehand: fp32 `slopes` times the one fp32 number `factor`,
// rounded once to the dtype of `input`. Differentiating the result raises.
at::Tensor scaled_like(const at::Tensor& input, const at::Tensor& slopes, const std::optional<at::Tensor>& factor);

}  // namespace isoloss::ops
