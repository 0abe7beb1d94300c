#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// PPO's clipped policy loss.
inline at::Tensor ppo_actor(const Inputs& in) {
  return in.over_targets(ppo_actor_losses(in.predict().log_probs, in.real("old_log_probs"), in.real("advantages")));
}

}  // namespace isoloss::reference::objectives
