#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "isoloss/engine/losses.h"

// The losses of reward modelling, PPO, DPO and GRPO. `response` is a boolean mask of the tokens that count. What lies
// outside it reaches no result and no gradient, even if it is NaN.
namespace isoloss::engine {

struct PairwiseRewardOptions {
  int64_t pad_token = 0;
  int64_t num_padding_at_beginning = 0;  // so many pad tokens do not end a sequence
  bool compute_fp32_loss = true;
};

struct PairwiseReward {
  Loss loss;                 // its targets are the pairs
  at::Tensor chosen_scores;  // [P]: the reward at each sequence's last token
  at::Tensor rejected_scores;
};

// Token ids and a reward for each position, all [P, T]. A sequence ends at its first pad token. A pair's loss is the
// mean of -logsigmoid(chosen - rejected) from the first position where the two differ up to the later end, or at
// position T - 1 if they never differ.
PairwiseReward pairwise_reward_loss(const at::Tensor& chosen_ids, const at::Tensor& rejected_ids,
                                    const at::Tensor& chosen_rewards, const at::Tensor& rejected_rewards,
                                    const PairwiseRewardOptions& options);

struct PpoLossOptions {
  double clip = 0.2;
  bool compute_fp32_loss = true;
};

// The response's mean of max(-A r, -A clamp(r, 1 - clip, 1 + clip)), where r = exp(log_probs - old_log_probs).
// All four tensors have one shape, and only the first gets a gradient.
Loss ppo_actor_loss(const at::Tensor& log_probs, const at::Tensor& old_log_probs, const at::Tensor& advantages,
                    const at::Tensor& response, const PpoLossOptions& options = {});

// Half the response's mean of max((v - R)^2, (v' - R)^2), where v' is v clamped to within `clip` of its old value.
// All four tensors have one shape, and only the first gets a gradient.
Loss ppo_critic_loss(const at::Tensor& values, const at::Tensor& old_values, const at::Tensor& returns,
                     const at::Tensor& response, const PpoLossOptions& options = {});

struct PpoRewardOptions {
  double kl = 0.1;
  double score_clip = 5;
  bool compute_fp32_loss = true;
};

// [B, T], detached: -kl * (log_probs - reference_log_probs) on the response, whose last token also gets its row's
// clamped score from `scores` [B], and 0 elsewhere.
at::Tensor ppo_rewards(const at::Tensor& log_probs, const at::Tensor& reference_log_probs, const at::Tensor& scores,
                       const at::Tensor& response, const PpoRewardOptions& options = {});

struct PpoAdvantageOptions {
  double gamma = 1;
  double lambda = 0.95;
  bool compute_fp32_loss = true;
};

// Both [B, T], detached, and 0 outside the response.
struct Advantages {
  at::Tensor advantages;
  at::Tensor returns;  // the advantages plus the values
};

// Generalised advantage estimates over each row's response tokens. The value after the last of them is 0.
Advantages ppo_advantages(const at::Tensor& rewards, const at::Tensor& values, const at::Tensor& response,
                          const PpoAdvantageOptions& options = {});

// Answers to B prompts. All three are [B, T], and only the first gets a gradient.
struct Answers {
  at::Tensor log_probs;
  at::Tensor reference_log_probs;
  at::Tensor response;
};

struct DpoOptions {
  double beta = 0.1;
  bool compute_fp32_loss = true;
};

// The mean over pairs of -logsigmoid(beta * (c - r)), where c and r are the sums of log_probs - reference_log_probs
// over the chosen and the rejected response. The targets are the pairs. The two sides may differ in T.
Loss dpo_loss(const Answers& chosen, const Answers& rejected, const DpoOptions& options = {});

// For rewards [prompts, G], with all G answers to a prompt in its row: each less its row's mean, over the row's sample
// standard deviation plus `epsilon`. Take them before the answers are split.
at::Tensor group_advantages(const at::Tensor& rewards, double epsilon = 1e-4);

enum class Normaliser {
  kToken,     // the mean over all tokens; the targets are the tokens
  kSequence,  // the mean over answers of each one's mean; the targets are the answers
  kConstant,  // the mean over answers of each one's sum over `max_length`; the targets are the answers
};

struct GrpoOptions {
  Normaliser normaliser = Normaliser::kToken;
  int64_t max_length = 0;  // kConstant needs it
  double clip = 0.2;
  double beta = 0.04;
  bool compute_fp32_loss = true;
};

// A token's loss is that of PPO's actor with its answer's advantage, from `advantages` [B], plus beta * (exp(d) - d -
// 1), where d = reference_log_probs - log_probs.
Loss grpo_loss(const Answers& answers, const at::Tensor& old_log_probs, const at::Tensor& advantages,
               const GrpoOptions& options = {});

}  // namespace isoloss::engine
