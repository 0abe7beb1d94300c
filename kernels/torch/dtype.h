#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "isoloss/kernels/rows.h"

namespace isoloss::ops {

// The kernels' name for a tensor's dtype, if they handle it.
inline std::optional<kernels::Dtype> kernel_dtype(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return kernels::Dtype::kFloat32;
    case at::kBFloat16:
      return kernels::Dtype::kBfloat16;
    case at::kHalf:
      return kernels::Dtype::kFloat16;
    default:
      return std::nullopt;
  }
}

}  // namespace isoloss::ops
