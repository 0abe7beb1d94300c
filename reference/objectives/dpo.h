#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// Direct preference optimization: equation 7 of Rafailov et al., 2023. The first answer is the preferred one.
inline at::Tensor dpo(const Inputs& in) {
  constexpr double kBeta = 0.1;
  const Answers answers = in.answers();
  const at::Tensor log_ratios = ((answers.log_probs - in.of_answers("reference_log_probs")) * answers.mask).sum(2);
  return -at::log_sigmoid(kBeta * (log_ratios[0] - log_ratios[1])).unsqueeze(0);
}

}  // namespace isoloss::reference::objectives
