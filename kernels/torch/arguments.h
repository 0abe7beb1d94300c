#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "isoloss/kernels/torch/cross_entropy.h"

// Checks of the cross-entropy ops' arguments, with errors in the style of checks.h.
namespace isoloss::ops {

// Reads the labels and the normalizer only if they are on the CPU; elsewhere the kernel checks their values.
void check_options(const char* op, const at::Tensor& labels, int64_t vocab_size, const CrossEntropyOptions& options);

// That a kernel can write the gradient of `logits` to `out` while it reads them.
void check_out(const char* op, const at::Tensor& logits, const at::Tensor& out);

}  // namespace isoloss::ops
