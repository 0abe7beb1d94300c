#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// PPO's clipped value loss.
inline at::Tensor ppo_critic(const Inputs& in) {
  return in.over_targets(ppo_critic_losses(in.predict().values, in.real("old_values"), in.real("returns")));
}

}  // namespace isoloss::reference::objectives
