#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// The weighted cross-entropy of one class for each sample, read at its last token.
inline at::Tensor sequence_classes(const Inputs& in) {
  const at::Tensor last = in.batch.at("attention_mask").sum(1) - 1;
  const at::Tensor logits = in.run().logits.index({at::arange(last.size(0)), last});
  return token_losses(logits, in.batch.at("class_ids").squeeze(1), {.weight = in.real("class_weights")[0]})
      .unsqueeze(0);
}

}  // namespace isoloss::reference::objectives
