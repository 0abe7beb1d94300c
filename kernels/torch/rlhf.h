#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

// The losses of reward modelling and PPO, for fp32, bf16 and fp16 inputs in any mix. Results are fp32, and a mean over
// nothing is 0. What lies outside a mask or a span reaches no result and no gradient, even if it is NaN.
namespace isoloss::ops {

struct PairwiseReward {
  at::Tensor loss;
  at::Tensor chosen_scores;  // [P]: the reward at each sequence's last token
  at::Tensor rejected_scores;
};

// Token ids and a reward for each position, all [P, T]. A sequence ends at its first pad token after the first
// `num_padding_at_beginning` of them. The loss is the mean over pairs of the mean of -logsigmoid(chosen - rejected)
// from the first position where the two differ up to the later end, or at position T - 1 if they never differ.
PairwiseReward pairwise_reward_loss(const at::Tensor& chosen_ids, const at::Tensor& rejected_ids,
                                    const at::Tensor& chosen_rewards, const at::Tensor& rejected_rewards,
                                    int64_t pad_token, int64_t num_padding_at_beginning = 0);

// The mean over the boolean `response` of max(-A r, -A clamp(r, 1 - clip, 1 + clip)), where
// r = exp(log_probs - old_log_probs). All four tensors have one shape, and only the first gets a gradient.
at::Tensor ppo_actor_loss(const at::Tensor& log_probs, const at::Tensor& old_log_probs, const at::Tensor& advantages,
                          const at::Tensor& response, double clip = 0.2);

// Likewise half the mean of max((v - R)^2, (v' - R)^2), where v' is v clamped to within `clip` of its old value.
at::Tensor ppo_critic_loss(const at::Tensor& values, const at::Tensor& old_values, const at::Tensor& returns,
                           const at::Tensor& response, double clip = 0.2);

}  // namespace isoloss::ops
