#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/engine/losses.h"

// What a model needs to run on part of its weights (the tensor axis) or on part of each sequence (the context axis).
namespace isoloss::engine {

using GroupHandle = c10::intrusive_ptr<c10d::ProcessGroup>;

// The ranks that work on the same micro-batches as this one. An axis without a group has one rank.
struct Axes {
  // These ranks hold different slices of each sequence. Each counts the targets of its own slice, and runs the backward
  // pass even where that count is 0, so the mean of no targets must have the gradient 0, as those of losses.h have.
  GroupHandle context;
  // These ranks hold different parts of some weights. They give the same window, and get the same losses.
  GroupHandle tensor;
  // The parameters of which each tensor rank holds its own part. All others are copies, which must start equal.
  std::vector<at::Tensor> sharded;
  // The copies that see only a slice of the sequence, as norms do under sequence parallelism. Their gradients add up.
  std::vector<at::Tensor> partial;
};

// Collectives with a gradient. All ranks of the group call them in the same order, with tensors of the same shape.

// Before a layer of which each rank computes a part. The value stays, and the ranks' gradients are added up.
at::Tensor to_shards(const at::Tensor& same, const GroupHandle& group);
// After such a layer. The ranks' values are added up, and the gradient stays.
at::Tensor sum_shards(const at::Tensor& part, const GroupHandle& group);
// The ranks' slices, joined along `dim` in the order of the ranks. A slice gets the sum of all ranks' gradients for it.
at::Tensor join_slices(const at::Tensor& slice, int64_t dim, const GroupHandle& group);
// This rank's slice of the sum of the ranks' values.
at::Tensor sum_to_slice(const at::Tensor& part, int64_t dim, const GroupHandle& group);

// This rank's slice along `dim`, whose size must be a multiple of the group's. It does not communicate.
at::Tensor slice_of(const at::Tensor& whole, int64_t dim, const GroupHandle& group);

// What each position of labels [..., T] predicts: the next label, and nothing at the end. Slice these and not the
// labels, since a slice's last position predicts the first label of the next.
at::Tensor next_labels(const at::Tensor& labels, int64_t ignore_index = kNoTarget);

// The fp32 cross-entropy of logits [..., V / ranks] against targets [...], without a shift. The ranks of `vocabulary`
// hold consecutive parts of the vocabulary, of any widths, and all get the same loss.
Loss sharded_token_loss(const at::Tensor& logits, const at::Tensor& targets, const GroupHandle& vocabulary,
                        int64_t ignore_index = kNoTarget);

}  // namespace isoloss::engine
