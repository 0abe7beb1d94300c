#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/kernels/torch/cross_entropy.h"

namespace isoloss::ops {

// cross_entropy where the ranks of `group` hold consecutive slices of the vocabulary, in rank order and of any widths.
// All ranks give the same labels and options, and get the same loss and the gradient of their own slice. They exchange
// 16 bytes a row, once. Without `shard_sizes`, the width on each rank, they first exchange those, and the host waits.
at::Tensor vocab_parallel_cross_entropy(const at::Tensor& logits, const at::Tensor& labels, c10d::ProcessGroup& group,
                                        const CrossEntropyOptions& options = {}, std::vector<int64_t> shard_sizes = {});

}  // namespace isoloss::ops
