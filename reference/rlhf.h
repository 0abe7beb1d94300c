#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

// The losses of reward modelling and PPO, before any mean is taken. Masks are boolean.
namespace isoloss::reference {

// z[y] - logsumexp(z) for logits [..., V] and labels [...], and 0 where there is no target.
at::Tensor token_log_probs(const at::Tensor& logits, const at::Tensor& labels);

// -sum(p log p) with p = softmax(z), and 0 where there is no target.
at::Tensor token_entropies(const at::Tensor& logits, const at::Tensor& labels);

struct PairwiseReward {
  at::Tensor losses;  // [P], as are the scores
  at::Tensor chosen_scores;
  at::Tensor rejected_scores;
};

// Token ids and a reward for each position, all [P, T]. A sequence ends at its first pad token after the first
// `leading_pads` of them. A pair's loss is the mean of -logsigmoid(chosen - rejected) from the first position where the
// two differ up to the later end, or at position T - 1 if they never differ.
PairwiseReward pairwise_reward(const at::Tensor& chosen_ids, const at::Tensor& rejected_ids,
                               const at::Tensor& chosen_rewards, const at::Tensor& rejected_rewards, int64_t pad_token,
                               int64_t leading_pads = 0);

at::Tensor ppo_actor_losses(const at::Tensor& log_probs, const at::Tensor& old_log_probs, const at::Tensor& advantages,
                            double clip = 0.2);

at::Tensor ppo_critic_losses(const at::Tensor& values, const at::Tensor& old_values, const at::Tensor& returns,
                             double clip = 0.2);

// [B, T]: -kl * (log_probs - reference_log_probs) on the response, whose last token also gets the clamped score [B].
at::Tensor ppo_rewards(const at::Tensor& log_probs, const at::Tensor& reference_log_probs, const at::Tensor& scores,
                       const at::Tensor& response, double kl = 0.1, double score_clip = 5);

// [B, T]: generalised advantage estimates over each row's response tokens, and 0 elsewhere. The value after the last
// of them is 0. The returns are these plus the values.
at::Tensor ppo_advantages(const at::Tensor& rewards, const at::Tensor& values, const at::Tensor& response,
                          double gamma = 1, double lambda = 0.95);

}  // namespace isoloss::reference
