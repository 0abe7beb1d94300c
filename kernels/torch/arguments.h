#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "isoloss/kernels/torch/cross_entropy.h"

// Checks of the ops' arguments. Each throws an error that begins with `op` and names the requirement and the value.
namespace isoloss::ops {

// Devices, dtypes and shapes. Reads no element.
void check_arguments(const char* op, const at::Tensor& logits, const at::Tensor& labels,
                     const CrossEntropyOptions& options);

// That a kernel can write the gradient of `logits` to `out` while it reads them.
void check_out(const char* op, const at::Tensor& logits, const at::Tensor& out);

struct Targets {
  // For each row of the logits, after the shift: its class, or kernels::kIgnoredRow.
  std::vector<int64_t> classes;
  // What the reduction divides by. Never 0.
  double divisor = 1;
};

// Reads and checks the values of the labels and of the normalizer.
Targets read_targets(const char* op, const at::Tensor& labels, int64_t vocab_size, const CrossEntropyOptions& options);

}  // namespace isoloss::ops
