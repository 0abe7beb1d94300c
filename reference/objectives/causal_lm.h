#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// The cross-entropy of each next token.
inline at::Tensor causal_lm(const Inputs& in) {
  return next_token_losses(in.run().logits, in.batch.at("labels"), in.label_smoothing).sum(1).unsqueeze(0);
}

}  // namespace isoloss::reference::objectives
