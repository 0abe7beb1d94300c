#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

// What data parallelism asks of a group. Every rank calls these, with tensors on a device that the group can serve.
namespace isoloss::engine {

// Reduces `tensor` in place, waits, and returns it.
at::Tensor all_reduce(c10d::ProcessGroup& group, const at::Tensor& tensor,
                      c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM);

// Every rank's tensor, in the order of the ranks. All have the same shape.
std::vector<at::Tensor> all_gather(c10d::ProcessGroup& group, const at::Tensor& tensor);

double max_over_ranks(c10d::ProcessGroup& group, double value, at::Device device);

// Gloo aborts and NCCL hangs on buffers of unequal size, so ranks compare what they are about to send by a hash.
bool same_on_all_ranks(c10d::ProcessGroup& group, const std::string& text, at::Device device);

// Runs `work`, which must not communicate. If it throws on any rank, every rank throws, starting with `context`.
void succeed_together(c10d::ProcessGroup& group, const std::string& context, at::Device device,
                      const std::function<void()>& work);

// Overwrites `tensors` with rank 0's. If their number, shapes or dtypes differ between ranks, it throws on every rank.
void copy_from_rank_0(c10d::ProcessGroup& group, const std::vector<at::Tensor>& tensors, int64_t bucket_bytes);

// Replaces the gradient of each master weight with its mean over the ranks. A missing gradient counts as zero. One
// that is missing on every rank stays so, and the optimizer passes over that weight as it would without the split.
void average_gradients(c10d::ProcessGroup& group, const std::vector<at::Tensor>& masters, int64_t bucket_bytes);

}  // namespace isoloss::engine
