#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <tuple>

#include "isoloss/kernels/torch/cross_entropy.h"

namespace isoloss::ops {

// One walk over the chunks of a linear head. It gives the loss and, where `wanted`, the fp32 gradients of `hidden`,
// `head_weight` and `bias`, times `upstream` if that is given. The others are empty.
std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> linear_pass(
    const at::Tensor& hidden, const at::Tensor& head_weight, const at::Tensor& labels,
    const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& upstream, std::array<bool, 3> wanted,
    int64_t chunk_rows, at::ScalarType product_dtype, const CrossEntropyOptions& options);

}  // namespace isoloss::ops
