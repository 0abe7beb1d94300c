#include "isoloss/subjects/case_loss.h"

#include <ATen/ATen.h>

#include <tuple>

#include "isoloss/conformance/objectives/objectives.h"
#include "isoloss/engine/rlhf.h"

namespace isoloss::subjects {
namespace {

using conformance::kCausalLm;
using conformance::kTwoHeads;
using conformance::Returns;
using conformance::StepTrace;
using Pair = std::tuple<at::Tensor, at::Tensor>;
using Named = std::map<std::string, at::Tensor>;

void note(const std::string& side, const at::Tensor& tensor, StepTrace& seen) {
  seen.texts[side] += c10::str(tensor.sizes());
  seen.values[side].push_back(tensor.detach().to(at::kDouble).abs().sum().item<double>());
}

void note(const std::string& side, const Pair& pair, StepTrace& seen) {
  note(side, std::get<0>(pair), seen);
  note(side, std::get<1>(pair), seen);
}

void note(const std::string& side, const Named& named, StepTrace& seen) {
  for (const auto& [name, tensor] : named) {
    seen.texts[side] += name;
    note(side, tensor, seen);
  }
}

template <typename Model>
auto watched_forward(const engine::Engine& engine, const Model& model, StepTrace& seen) {
  auto received = engine.forward([&] {
    auto returned = model();
    note("returned", returned, seen);
    return returned;
  });
  note("received", received, seen);
  return received;
}

engine::Loss masked_mean(const at::Tensor& losses, const at::Tensor& mask) {
  const auto count = mask.sum().item<int64_t>();
  return {(losses * mask).sum() / std::max<int64_t>(count, 1), count};
}

}  // namespace

engine::Window CaseLoss::window(const std::vector<Batch>& batches) const {
  std::vector<engine::Term> terms;
  for (const conformance::Term& term : conformance::terms_of(c.objective)) {
    std::vector<int64_t> counts;
    for (const Batch& batch : batches) {
      if (c.objective == "reward") {
        counts.push_back(batch.at("chosen_ids").size(0));
      } else if (term.name == "value") {
        counts.push_back(batch.at("value_mask").sum().item<int64_t>());
      } else {
        counts.push_back(engine::causal_lm_targets(batch.at("labels")));
      }
    }
    terms.push_back(c.reduction == conformance::Reduction::kTokenMean
                        ? engine::Term::token_mean(term.name, term.weight, counts)
                        : engine::Term::batch_mean(term.name, term.weight, std::ssize(batches)));
  }
  return engine::Window(terms);
}

engine::Losses CaseLoss::losses(const engine::Engine& engine, const CaseModel& model, const Batch& batch,
                                StepTrace& seen) const {
  const auto run = [&](const char* ids) { return model.forward(batch.at(ids), batch.at("attention_mask")); };
  if (c.objective == "reward") {
    const engine::PairwiseReward reward = engine::pairwise_reward_loss(
        batch.at("chosen_ids"), batch.at("rejected_ids"), engine.forward(run, "chosen_ids").values,
        engine.forward(run, "rejected_ids").values, {.compute_fp32_loss = compute_fp32_loss});
    return {{engine::kOnlyTerm, reward.loss}};
  }
  if (c.objective == kTwoHeads) {
    const auto [logits, values] = watched_forward(
        engine,
        [&] {
          const Outputs outputs = run("input_ids");
          return Pair{outputs.logits, outputs.values};
        },
        seen);
    return losses({logits, values}, batch);
  }
  if (c.model.returns == Returns::kLogits) return losses(engine.forward(run, "input_ids"), batch);

  // These models compute their own loss.
  const auto pair = [&] {
    const Outputs outputs = run("input_ids");
    return Pair{losses(outputs, batch).at(engine::kOnlyTerm).mean, outputs.logits};
  };
  const auto scalar = [&] { return std::get<0>(pair()); };
  const auto named = [&] {
    const auto [loss, logits] = pair();
    return Named{{"loss", loss}, {"logits", logits}};
  };
  const at::Tensor mean = c.model.returns == Returns::kScalar  ? watched_forward(engine, scalar, seen)
                          : c.model.returns == Returns::kTuple ? std::get<0>(watched_forward(engine, pair, seen))
                                                               : watched_forward(engine, named, seen).at("loss");
  return {{engine::kOnlyTerm, {mean, engine::causal_lm_targets(batch.at("labels"))}}};
}

engine::Losses CaseLoss::losses(const Outputs& outputs, const Batch& batch) const {
  const bool fp32 = compute_fp32_loss;
  const auto only = [](const engine::Loss& loss) { return engine::Losses{{engine::kOnlyTerm, loss}}; };
  const auto causal_lm = [&] {
    return engine::causal_lm_loss(outputs.logits, batch.at("labels"), {.compute_fp32_loss = fp32});
  };
  if (c.objective == kCausalLm) return only(causal_lm());

  const at::Tensor labels = batch.at("labels").slice(1, 1);
  const at::Tensor response = labels != engine::kNoTarget;
  const at::Tensor values = outputs.values.defined() ? outputs.values.slice(1, 0, -1) : at::Tensor();
  const auto log_probs = [&] {
    return engine::token_log_probs(outputs.logits.slice(1, 0, -1), labels, {.compute_fp32_loss = fp32});
  };
  if (c.objective == kTwoHeads) {
    return {{"lm", causal_lm()},
            {"value", masked_mean((values - batch.at("returns")).square(), batch.at("value_mask"))}};
  }
  if (c.objective == "log-probs") return only(masked_mean(-batch.at("advantages") * log_probs(), response));
  if (c.objective == "ppo-actor") {
    return only(engine::ppo_actor_loss(log_probs(), batch.at("old_log_probs"), batch.at("advantages"), response,
                                       {.compute_fp32_loss = fp32}));
  }
  if (c.objective == "ppo-critic") {
    return only(engine::ppo_critic_loss(values, batch.at("old_values"), batch.at("returns"), response,
                                        {.compute_fp32_loss = fp32}));
  }
  TORCH_CHECK(c.objective == "advantages", "the engine's subject has no objective '", c.objective, "'");
  const at::Tensor rewards = engine::ppo_rewards(log_probs(), batch.at("reference_log_probs"),
                                                 batch.at("score").squeeze(1), response, {.compute_fp32_loss = fp32});
  const at::Tensor returns = engine::ppo_advantages(rewards, values, response, {.compute_fp32_loss = fp32}).returns;
  return only(masked_mean((values - returns.to(at::kFloat)).square() / 2, response));
}

}  // namespace isoloss::subjects
