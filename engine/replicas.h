#pragma once

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

// What data parallelism asks of a group. Every rank calls these, with tensors on a device that the group can serve.
namespace isoloss::engine {

// Reduces `tensor` in place, waits, and returns it.
at::Tensor all_reduce(c10d::ProcessGroup& group, const at::Tensor& tensor,
                      c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM);

// Overwrites `tensors` with rank 0's. If their number, shapes or dtypes differ between ranks, it throws on every rank.
void copy_from_rank_0(c10d::ProcessGroup& group, const std::vector<at::Tensor>& tensors);

// Replaces each gradient with its mean over the ranks, summed in at least fp32. A missing gradient counts as zero. One
// that is missing on every rank stays so, and the optimizer passes over that parameter as it would without the split.
void average_gradients(c10d::ProcessGroup& group, const std::vector<at::Tensor>& parameters);

}  // namespace isoloss::engine
