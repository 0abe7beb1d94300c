#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// The weighted cross-entropy of a class at each position that has a target.
inline at::Tensor token_classes(const Inputs& in) {
  const at::Tensor logits = in.run().logits.slice(1, 0, -1);
  return in.over_targets(token_losses(logits, in.batch.at("class_ids"), {.weight = in.real("class_weights")[0]}));
}

}  // namespace isoloss::reference::objectives
