#pragma once

#include "isoloss/reference/objectives/inputs.h"

// Group relative policy optimization: equations 3 and 4 of Shao et al., 2024. A sample is a group of two answers.
namespace isoloss::reference::objectives {

// [2, B, T - 1], and 0 outside the answers.
inline at::Tensor grpo_token_losses(const Inputs& in, const Answers& answers) {
  constexpr double kBeta = 0.04;
  const at::Tensor rewards = in.real("rewards").t();
  const at::Tensor advantages = (rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4);
  const at::Tensor old_log_probs = in.batch.contains("old_log_probs")
                                       ? in.of_answers("old_log_probs")
                                       : Inputs{in.model, in.rollout_weights, in.batch}.answers().log_probs.detach();
  const at::Tensor apart = in.of_answers("reference_log_probs") - answers.log_probs;
  const at::Tensor divergence = apart.exp() - apart - 1;
  return (ppo_actor_losses(answers.log_probs, old_log_probs, advantages.unsqueeze(2)) + kBeta * divergence) *
         answers.mask;
}

// A mean over all tokens of the step, as in DAPO (Yu et al., 2025).
inline at::Tensor grpo_token(const Inputs& in) {
  return grpo_token_losses(in, in.answers()).sum(at::IntArrayRef{0, 2}).unsqueeze(0);
}

// A mean over answers of each one's mean, as in the paper.
inline at::Tensor grpo_sequence(const Inputs& in) {
  const Answers answers = in.answers();
  return (grpo_token_losses(in, answers).sum(2) / answers.mask.sum(2).clamp_min(1)).sum(0, /*keepdim=*/true);
}

// A mean over answers of each one's sum over the longest length allowed, as in Dr. GRPO (Liu et al., 2025).
inline at::Tensor grpo_constant(const Inputs& in) {
  constexpr double kLongest = 16;
  return grpo_token(in) / kLongest;
}

}  // namespace isoloss::reference::objectives
