#include "isoloss/reference/objective.h"

#include <ATen/ATen.h>

#include "isoloss/reference/cross_entropy.h"
#include "isoloss/reference/rlhf.h"

namespace isoloss::reference {

at::Tensor sample_losses(const Objective& objective, const Model& model, const Weights& weights, const Batch& batch) {
  const at::ScalarType dtype = at::promote_types(weights.begin()->second.scalar_type(), at::kFloat);
  const auto input = [&](const char* name) { return batch.at(name).to(dtype); };
  const auto run = [&](const char* ids) {
    const Outputs outputs = forward(model, weights, batch.at(ids), batch.at("attention_mask"));
    return Outputs{outputs.logits.to(dtype), model.value_head ? outputs.values.to(dtype) : at::Tensor()};
  };
  if (objective.name == "reward") {
    const PairwiseReward reward =
        pairwise_reward(batch.at("chosen_ids"), batch.at("rejected_ids"), run("chosen_ids").values,
                        run("rejected_ids").values, /*pad_token=*/0);
    return reward.losses.unsqueeze(0);
  }

  const Outputs outputs = run("input_ids");
  if (objective.name == "causal-lm")
    return next_token_losses(outputs.logits, batch.at("labels"), objective.label_smoothing).sum(1).unsqueeze(0);

  // From here on, column t stands for the prediction of label t + 1.
  const at::Tensor labels = batch.at("labels").slice(1, 1);
  const at::Tensor is_target = labels != kNoTarget;
  const at::Tensor log_probs = token_log_probs(outputs.logits.slice(1, 0, -1), labels);
  const at::Tensor values = model.value_head ? outputs.values.slice(1, 0, -1) : at::Tensor();
  const auto over_targets = [&](const at::Tensor& losses) { return (losses * is_target).sum(1).unsqueeze(0); };

  if (objective.name == "two-heads") {
    const at::Tensor value_losses = (values - input("returns")).square() * input("value_mask");
    return at::stack({-log_probs.sum(1), value_losses.sum(1)});
  }
  if (objective.name == "log-probs") return over_targets(-input("advantages") * log_probs);
  if (objective.name == "ppo-actor") {
    return over_targets(ppo_actor_losses(log_probs, input("old_log_probs"), input("advantages")));
  }
  if (objective.name == "ppo-critic")
    return over_targets(ppo_critic_losses(values, input("old_values"), input("returns")));

  TORCH_CHECK(objective.name == "advantages", "sample_losses: unknown objective '", objective.name, "'");
  const at::Tensor rewards =
      ppo_rewards(log_probs.detach(), input("reference_log_probs"), input("score").squeeze(1), is_target);
  const at::Tensor returns = ppo_advantages(rewards, values.detach(), is_target) + values.detach();
  return over_targets((values - returns).square() / 2);
}

}  // namespace isoloss::reference
