#pragma once

#include <ATen/core/Tensor.h>

#include "isoloss/reference/model.h"
#include "isoloss/reference/objective.h"

namespace isoloss::reference {

struct Step {
  double loss = 0;
  at::Tensor sample_losses;  // [K, B]
  Weights gradient;          // zero for a parameter that the loss does not use
};

// The loss sum(shares * sample_losses) and its gradient, in one forward and one backward pass. For the mean over
// targets every share is 1 / targets.
Step unsplit_step(const Model& model, const Weights& weights, const Batch& batch, const at::Tensor& shares,
                  const LossChoice& choice = {});

}  // namespace isoloss::reference
