#pragma once

#include <ATen/core/Tensor.h>

#include "isoloss/reference/model.h"

namespace isoloss::reference {

// Every sample of a step, from all ranks and micro-batches, as [B, T] tensors.
struct Batch {
  at::Tensor input_ids;
  at::Tensor labels;
  at::Tensor attention_mask;
};

struct Step {
  double loss = 0;
  at::Tensor sample_losses;  // [B]: each sample's token losses, summed.
  Weights gradient;
};

// The loss sum(shares * sample_losses) and its gradient, in one forward and one backward pass. For the mean over
// targets every share is 1 / targets. The model runs in the weights' dtype, and the loss in that or fp32 if wider.
Step unsplit_step(const Model& model, const Weights& weights, const Batch& batch, const at::Tensor& shares);

}  // namespace isoloss::reference
