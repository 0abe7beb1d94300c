#pragma once

#include "isoloss/reference/objectives/inputs.h"

namespace isoloss::reference::objectives {

// The experts' load-balancing loss: equations 4 to 6 of Fedus et al., 2022, with two experts for each token. It is
// E * sum(f * P), where f is the share of the step's tokens that go to each expert and P is the router's mean
// probability over them. f has no gradient, so once it is known the loss is a mean over tokens.
inline at::Tensor load_balancing(const Inputs& in) {
  const at::Tensor bias = in.real("router_bias")[0];
  const int64_t experts = bias.size(0);
  const at::Tensor probabilities = (in.run().logits.slice(1, 0, -1).slice(2, 0, experts) + bias).softmax(2);
  const at::Tensor routed = probabilities.detach().index({in.is_target()});
  const at::Tensor is_chosen = routed >= std::get<0>(routed.topk(2)).slice(1, 1);
  const at::Tensor fractions = is_chosen.to(in.dtype()).sum(0) / std::max<int64_t>(routed.size(0), 1);
  return in.over_targets(experts * (probabilities * fractions).sum(2));
}

}  // namespace isoloss::reference::objectives
