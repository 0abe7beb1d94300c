#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// The squared error of the values against returns that come from rewards and advantages, and get no gradient.
inline at::Tensor advantages(const Inputs& in) {
  const auto [log_probs, values] = in.predict();
  const at::Tensor rewards =
      ppo_rewards(log_probs.detach(), in.real("reference_log_probs"), in.real("score").squeeze(1), in.is_target());
  const at::Tensor returns = ppo_advantages(rewards, values.detach(), in.is_target()) + values.detach();
  return in.over_targets((values - returns).square() / 2);
}

}  // namespace isoloss::reference::objectives
