#pragma once

#include <ATen/ATen.h>

#include "isoloss/reference/cross_entropy.h"
#include "isoloss/reference/objective.h"
#include "isoloss/reference/rlhf.h"

namespace isoloss::reference::objectives {

// [B, T - 1]. Column t stands for the prediction of label t + 1.
struct Predictions {
  at::Tensor log_probs;
  at::Tensor values;  // if the model has a value head
};

// [2, B, T - 1]: each prompt's own answer, and the other one.
struct Answers {
  at::Tensor log_probs;
  at::Tensor mask;
};

// What an objective is computed from. Each gives what `sample_losses` does.
struct Inputs {
  const Model& model;
  const Weights& weights;
  const Batch& batch;
  double label_smoothing = 0;
  Weights rollout_weights;  // of the policy that gave the answers, where the batch has no old_log_probs

  at::ScalarType dtype() const { return at::promote_types(weights.begin()->second.scalar_type(), at::kFloat); }
  at::Tensor real(const char* name) const { return batch.at(name).to(dtype()); }
  at::Tensor is_target() const { return batch.at("labels").slice(1, 1) != kNoTarget; }
  at::Tensor over_targets(const at::Tensor& losses) const { return (losses * is_target()).sum(1).unsqueeze(0); }

  Outputs run(const char* ids = "input_ids") const {
    const Outputs outputs = forward(model, weights, batch.at(ids), batch.at("attention_mask"));
    return {outputs.logits.to(dtype()), model.value_head ? outputs.values.to(dtype()) : at::Tensor()};
  }

  Predictions predict() const {
    const Outputs outputs = run();
    return {token_log_probs(outputs.logits.slice(1, 0, -1), batch.at("labels").slice(1, 1)),
            model.value_head ? outputs.values.slice(1, 0, -1) : at::Tensor()};
  }

  Answers answers() const {
    const at::Tensor other_mask = batch.at("other_mask");
    const at::Tensor other_labels = batch.at("other_ids").slice(1, 1).masked_fill(~other_mask, kNoTarget);
    return {at::stack({predict().log_probs, token_log_probs(run("other_ids").logits.slice(1, 0, -1), other_labels)}),
            at::stack({is_target(), other_mask})};
  }

  at::Tensor of_answers(const std::string& name) const {
    return at::stack({batch.at(name), batch.at("other_" + name)}).to(dtype());
  }
};

}  // namespace isoloss::reference::objectives
