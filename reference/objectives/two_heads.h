#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// The cross-entropy, and the squared error of the values over a mask of their own.
inline at::Tensor two_heads(const Inputs& in) {
  const Predictions predicted = in.predict();
  const at::Tensor value_losses = (predicted.values - in.real("returns")).square() * in.real("value_mask");
  return at::stack({-predicted.log_probs.sum(1), value_losses.sum(1)});
}

}  // namespace isoloss::reference::objectives
