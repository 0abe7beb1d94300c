#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <string>

#include "isoloss/reference/model.h"

namespace isoloss::reference {

// Every sample of a step, from all ranks and micro-batches, as tensors [B, ...]. docs/your-loop.md names them.
using Batch = std::map<std::string, at::Tensor>;

struct LossChoice {
  std::string objective = "causal-lm";
  double label_smoothing = 0;              // of causal-lm
  std::optional<Weights> rollout_weights;  // of the policy that gave the answers, if it has been updated since
};

// [K, B]: for each of the objective's K terms and each sample, the sum of that sample's losses. The model runs in the
// weights' dtype, and the losses in that or in fp32, whichever is wider.
at::Tensor sample_losses(const LossChoice& loss, const Model& model, const Weights& weights, const Batch& batch);

}  // namespace isoloss::reference
