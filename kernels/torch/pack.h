#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

// A list of tensors as one message of bytes that describes itself. A device without kernels goes through ATen.
namespace isoloss::ops {

// The tensors may have any dtypes, shapes and strides, or be undefined, but not be sparse, nested or quantized.
at::Tensor pack(at::TensorList tensors, at::Device device);

// Contiguous leaves on the message's device, each with its own memory. They have the bits, dtypes, shapes and
// `requires_grad` of those that were packed. Throws if the message is not one that `pack` could have made.
std::vector<at::Tensor> unpack(const at::Tensor& message);

}  // namespace isoloss::ops
