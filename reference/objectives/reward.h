#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// The pairwise loss of a reward model, which runs once on each sequence of a pair.
inline at::Tensor reward(const Inputs& in) {
  const PairwiseReward pairs =
      pairwise_reward(in.batch.at("chosen_ids"), in.batch.at("rejected_ids"), in.run("chosen_ids").values,
                      in.run("rejected_ids").values, /*pad_token=*/0);
  return pairs.losses.unsqueeze(0);
}

}  // namespace isoloss::reference::objectives
