#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// The plain policy gradient.
inline at::Tensor log_probs(const Inputs& in) {
  return in.over_targets(-in.real("advantages") * in.predict().log_probs);
}

}  // namespace isoloss::reference::objectives
