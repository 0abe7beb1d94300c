#include "isoloss/subjects/case_loss.h"

#include <ATen/ATen.h>

#include <tuple>

#include "isoloss/conformance/objectives/objectives.h"
#include "isoloss/engine/experts.h"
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

at::Tensor response_of(const Batch& batch) { return batch.at("labels").slice(1, 1) != engine::kNoTarget; }

at::Tensor classes_of(const Batch& batch, const conformance::Objective& objective) {
  const at::Tensor& classes = batch.at("class_ids");
  return objective == "token-classes" ? classes.masked_fill(~response_of(batch), engine::kNoTarget)
                                      : classes.squeeze(1);
}

at::Tensor router_logits(const at::Tensor& logits, const Batch& batch) {
  const at::Tensor bias = batch.at("router_bias")[0];
  return logits.slice(1, 0, -1).slice(2, 0, bias.size(0)) + bias;
}

// Each prompt's own answer, and then all the other ones.
at::Tensor of_answers(const Batch& batch, const std::string& name) {
  return at::cat({batch.at(name), batch.at("other_" + name)});
}

engine::Answers answers_of(const CaseModel& model, const Batch& batch, bool compute_fp32_loss) {
  const at::Tensor ids = at::cat({batch.at("input_ids"), batch.at("other_ids")});
  const at::Tensor logits = model.forward(ids, batch.at("attention_mask").repeat({2, 1})).logits;
  return {engine::token_log_probs(logits.slice(1, 0, -1), ids.slice(1, 1), {.compute_fp32_loss = compute_fp32_loss}),
          of_answers(batch, "reference_log_probs"), at::cat({response_of(batch), batch.at("other_mask")})};
}

engine::Loss loss_of_answers(const conformance::Objective& objective, const engine::Answers& answers,
                             const Batch& batch, bool fp32) {
  if (objective == "dpo") {
    const auto half = [&](int index) {
      return engine::Answers{answers.log_probs.chunk(2)[index], answers.reference_log_probs.chunk(2)[index],
                             answers.response.chunk(2)[index]};
    };
    return engine::dpo_loss(half(0), half(1), {.compute_fp32_loss = fp32});
  }
  const engine::Normaliser normaliser = objective == "grpo-token"      ? engine::Normaliser::kToken
                                        : objective == "grpo-sequence" ? engine::Normaliser::kSequence
                                                                       : engine::Normaliser::kConstant;
  return engine::grpo_loss(answers, of_answers(batch, "old_log_probs"),
                           engine::group_advantages(batch.at("rewards")).t().flatten(),
                           {.normaliser = normaliser, .max_length = 16, .compute_fp32_loss = fp32});
}

int64_t count_in(const Batch& batch, const conformance::Objective& objective, const std::string& term) {
  const int64_t rows = batch.at("labels").size(0);
  if (objective == "reward" || objective == "dpo") return rows;
  if (objective == "grpo-sequence" || objective == "grpo-constant") return 2 * rows;
  if (term == "value") return batch.at("value_mask").sum().item<int64_t>();
  const int64_t targets = engine::causal_lm_targets(batch.at("labels"));
  return objective == "grpo-token" ? targets + batch.at("other_mask").sum().item<int64_t>() : targets;
}

}  // namespace

void CaseLoss::add_first_pass(const engine::Engine& engine, const CaseModel& model, std::vector<Batch>& batches) const {
  const c10::NoGradGuard no_grad;
  if (c.updates_per_rollout > 0) {
    for (Batch& batch : batches) {
      const std::vector<at::Tensor> old = answers_of(model, batch, compute_fp32_loss).log_probs.chunk(2);
      batch["old_log_probs"] = old[0];
      batch["other_old_log_probs"] = old[1];
    }
  }
  if (c.objective != "load-balancing") return;
  std::vector<at::Tensor> counts;
  for (const Batch& batch : batches) {
    const at::Tensor logits = model.forward(batch.at("input_ids"), batch.at("attention_mask")).logits;
    counts.push_back(engine::expert_counts(router_logits(logits, batch), response_of(batch)));
  }
  const at::Tensor of_step = engine.sum_over_ranks(at::stack(counts).sum(0));
  for (Batch& batch : batches) batch["expert_counts"] = of_step;
}

engine::Window CaseLoss::window(const std::vector<Batch>& batches) const {
  if (c.tensor * c.context > 1) {
    std::vector<int64_t> counts;
    for (const Batch& batch : batches) counts.push_back(batch.at("labels").ne(engine::kNoTarget).sum().item<int64_t>());
    if (c.reduction == conformance::Reduction::kTokenMean) return engine::Window::token_mean(counts);
    // A slice counts by its part of the micro-batch's targets.
    const at::Tensor own = at::tensor(counts).to(batches.front().at("labels").device(), at::kDouble);
    const at::Tensor parts = (own / engine::sum_shards(own, axes.context)).cpu();
    return engine::Window::weighted_mean({parts.data_ptr<double>(), parts.data_ptr<double>() + parts.numel()});
  }
  std::vector<engine::Term> terms;
  for (const conformance::Term& term : conformance::terms_of(c.objective)) {
    if (c.reduction == conformance::Reduction::kBatchMean) {
      terms.push_back(engine::Term::batch_mean(term.name, term.weight, std::ssize(batches)));
    } else if (c.objective.ends_with("-classes")) {
      std::vector<double> sums;
      for (const Batch& batch : batches)
        sums.push_back(engine::class_weight_sum(classes_of(batch, c.objective), batch.at("class_weights")[0]));
      terms.push_back(engine::Term::weighted_mean(term.name, term.weight, sums));
    } else {
      std::vector<int64_t> counts;
      for (const Batch& batch : batches) counts.push_back(count_in(batch, c.objective, term.name));
      terms.push_back(engine::Term::token_mean(term.name, term.weight, counts));
    }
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
  if (batch.contains("other_ids"))
    return {{engine::kOnlyTerm,
             loss_of_answers(c.objective, answers_of(model, batch, compute_fp32_loss), batch, compute_fp32_loss)}};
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
  if (c.tensor * c.context > 1) {
    engine::Loss loss = engine::sharded_token_loss(outputs.logits, batch.at("labels"), axes.tensor);
    if (c.reduction == conformance::Reduction::kBatchMean) {
      const at::Tensor own = at::full({1}, loss.targets, outputs.logits.options().dtype(at::kDouble));
      loss.weight_sum = (own / engine::sum_shards(own, axes.context)).item<double>();
    }
    return only(loss);
  }
  if (c.objective == kCausalLm) return only(causal_lm());
  if (c.objective.ends_with("-classes")) {
    const at::Tensor last = batch.at("attention_mask").sum(1) - 1;
    const at::Tensor logits = c.objective == "token-classes"
                                  ? outputs.logits.slice(1, 0, -1)
                                  : outputs.logits.index({at::arange(last.size(0), last.options()), last});
    return only(engine::classification_loss(logits, classes_of(batch, c.objective), batch.at("class_weights")[0],
                                            {.compute_fp32_loss = fp32}));
  }

  const at::Tensor labels = batch.at("labels").slice(1, 1);
  const at::Tensor response = response_of(batch);
  const at::Tensor values = outputs.values.defined() ? outputs.values.slice(1, 0, -1) : at::Tensor();
  const auto log_probs = [&] {
    return engine::token_log_probs(outputs.logits.slice(1, 0, -1), labels, {.compute_fp32_loss = fp32});
  };
  if (c.objective == kTwoHeads) {
    return {{"lm", causal_lm()},
            {"value", masked_mean((values - batch.at("returns")).square(), batch.at("value_mask"))}};
  }
  if (c.objective == "load-balancing") {
    // Which experts a token goes to must not depend on the loss's dtype, so only the loss gets the rounded logits.
    const at::Tensor logits = router_logits(outputs.logits, batch).to(fp32 ? at::kFloat : outputs.logits.scalar_type());
    return only(engine::load_balancing_loss(logits, response, batch.at("expert_counts"), {.compute_fp32_loss = fp32}));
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
