#include "isoloss/reference/objective.h"

#include "isoloss/reference/objectives/advantages.h"
#include "isoloss/reference/objectives/causal_lm.h"
#include "isoloss/reference/objectives/dpo.h"
#include "isoloss/reference/objectives/grpo.h"
#include "isoloss/reference/objectives/load_balancing.h"
#include "isoloss/reference/objectives/log_probs.h"
#include "isoloss/reference/objectives/ppo_actor.h"
#include "isoloss/reference/objectives/ppo_critic.h"
#include "isoloss/reference/objectives/reward.h"
#include "isoloss/reference/objectives/sequence_classes.h"
#include "isoloss/reference/objectives/token_classes.h"
#include "isoloss/reference/objectives/two_heads.h"

namespace isoloss::reference {

at::Tensor sample_losses(const LossChoice& loss, const Model& model, const Weights& weights, const Batch& batch) {
  static const std::map<std::string, at::Tensor (*)(const objectives::Inputs&)> kObjectives{
      {"advantages", objectives::advantages},       {"causal-lm", objectives::causal_lm},
      {"log-probs", objectives::log_probs},         {"ppo-actor", objectives::ppo_actor},
      {"ppo-critic", objectives::ppo_critic},       {"reward", objectives::reward},
      {"two-heads", objectives::two_heads},         {"sequence-classes", objectives::sequence_classes},
      {"token-classes", objectives::token_classes}, {"dpo", objectives::dpo},
      {"grpo-token", objectives::grpo_token},       {"grpo-sequence", objectives::grpo_sequence},
      {"grpo-constant", objectives::grpo_constant}, {"load-balancing", objectives::load_balancing},
  };
  TORCH_CHECK(kObjectives.contains(loss.objective), "sample_losses: unknown objective '", loss.objective, "'");
  return kObjectives.at(loss.objective)(
      {model, weights, batch, loss.label_smoothing, loss.rollout_weights.value_or(weights)});
}

}  // namespace isoloss::reference
