#include "isoloss/reference/rlhf.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "isoloss/reference/cross_entropy.h"

namespace isoloss::reference {
namespace {

std::vector<int64_t> positions_where(const at::Tensor& row) {
  const at::Tensor found = row.nonzero().contiguous();
  return {found.data_ptr<int64_t>(), found.data_ptr<int64_t>() + found.numel()};
}

int64_t end_of(const at::Tensor& ids, int64_t pad_token, int64_t leading_pads) {
  const std::vector<int64_t> pads = positions_where(ids == pad_token);
  return std::ssize(pads) > leading_pads ? pads[leading_pads] : ids.size(0);
}

}  // namespace

at::Tensor token_log_probs(const at::Tensor& logits, const at::Tensor& labels) { return -token_losses(logits, labels); }

at::Tensor token_entropies(const at::Tensor& logits, const at::Tensor& labels) {
  const at::Tensor log_probs = logits.log_softmax(-1);
  return -(log_probs.exp() * log_probs).sum(-1).where(labels != LossOptions{}.ignore_index, 0);
}

PairwiseReward pairwise_reward(const at::Tensor& chosen_ids, const at::Tensor& rejected_ids,
                               const at::Tensor& chosen_rewards, const at::Tensor& rejected_rewards, int64_t pad_token,
                               int64_t leading_pads) {
  std::vector<at::Tensor> losses;
  std::vector<at::Tensor> chosen_scores;
  std::vector<at::Tensor> rejected_scores;
  const int64_t length = chosen_ids.size(1);
  for (int64_t pair = 0; pair < chosen_ids.size(0); ++pair) {
    const int64_t chosen_end = end_of(chosen_ids[pair], pad_token, leading_pads);
    const int64_t rejected_end = end_of(rejected_ids[pair], pad_token, leading_pads);
    const std::vector<int64_t> differences = positions_where(chosen_ids[pair] != rejected_ids[pair]);
    const int64_t begin = differences.empty() ? length - 1 : differences.front();
    const int64_t end = differences.empty() ? length : std::max(chosen_end, rejected_end);
    losses.push_back(-at::log_sigmoid((chosen_rewards[pair] - rejected_rewards[pair]).slice(0, begin, end)).mean());
    chosen_scores.push_back(chosen_rewards[pair][chosen_end - 1]);
    rejected_scores.push_back(rejected_rewards[pair][rejected_end - 1]);
  }
  return {at::stack(losses), at::stack(chosen_scores), at::stack(rejected_scores)};
}

at::Tensor ppo_actor_losses(const at::Tensor& log_probs, const at::Tensor& old_log_probs, const at::Tensor& advantages,
                            double clip) {
  const at::Tensor ratio = (log_probs - old_log_probs).exp();
  return at::maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip));
}

at::Tensor ppo_critic_losses(const at::Tensor& values, const at::Tensor& old_values, const at::Tensor& returns,
                             double clip) {
  const at::Tensor clipped = values.clamp(old_values - clip, old_values + clip);
  return at::maximum((values - returns).square(), (clipped - returns).square()) / 2;
}

at::Tensor ppo_rewards(const at::Tensor& log_probs, const at::Tensor& reference_log_probs, const at::Tensor& scores,
                       const at::Tensor& response, double kl, double score_clip) {
  const at::Tensor is_last = response & (response.cumsum(1) == response.sum(1, /*keepdim=*/true));
  const at::Tensor penalty = -kl * (log_probs - reference_log_probs);
  return (penalty + is_last * scores.clamp(-score_clip, score_clip).unsqueeze(1)).masked_fill(~response, 0);
}

at::Tensor ppo_advantages(const at::Tensor& rewards, const at::Tensor& values, const at::Tensor& response, double gamma,
                          double lambda) {
  const at::Tensor advantages = at::zeros_like(rewards);
  at::Tensor next_value = at::zeros({rewards.size(0)}, rewards.options());
  at::Tensor next_advantage = next_value;
  for (int64_t t = rewards.size(1) - 1; t >= 0; --t) {
    const at::Tensor delta = rewards.select(1, t) + gamma * next_value - values.select(1, t);
    next_advantage = at::where(response.select(1, t), delta + gamma * lambda * next_advantage, next_advantage);
    next_value = at::where(response.select(1, t), values.select(1, t), next_value);
    advantages.select(1, t).copy_(next_advantage);
  }
  return advantages.masked_fill(~response, 0);
}

}  // namespace isoloss::reference
