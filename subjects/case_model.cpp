#include "isoloss/subjects/case_model.h"

#include <ATen/ATen.h>

#include <array>
#include <cmath>

namespace isoloss::subjects {
namespace {

// Rotary position embedding of x [B, heads, T, D].
at::Tensor with_positions(const at::Tensor& x) {
  const int64_t length = x.size(2);
  const int64_t half = x.size(3) / 2;
  std::vector<float> angles;
  for (int64_t t = 0; t < length; ++t) {
    for (int64_t i = 0; i < 2 * half; ++i) {
      const double exponent = static_cast<double>(i % half) / static_cast<double>(half);
      angles.push_back(static_cast<float>(static_cast<double>(t) / std::pow(10000.0, exponent)));
    }
  }
  const at::Tensor angle = at::tensor(angles).view({length, -1}).to(x.device());
  const std::vector<at::Tensor> halves = x.chunk(2, -1);
  return x * angle.cos().to(x.dtype()) + at::cat({-halves[1], halves[0]}, -1) * angle.sin().to(x.dtype());
}

}  // namespace

CaseModel::CaseModel(const conformance::Case& c, const conformance::Weights& weights, at::Device device)
    : model_(c.model) {
  const at::ScalarType dtype = std::array{at::kFloat, at::kBFloat16, at::kHalf}.at(static_cast<size_t>(c.dtype));
  for (const auto& [name, values] : weights) {
    at::Tensor parameter = at::tensor(values, at::kDouble);
    if (name.ends_with("down_proj.weight")) {
      parameter = parameter.view({model_.hidden_size, -1});
    } else if (!name.ends_with("norm.weight") && name != "rare.weight") {
      parameter = parameter.view({-1, model_.hidden_size});
    }
    parameters_[name] = parameter.to(device, dtype).requires_grad_();
  }
}

at::Tensor CaseModel::normalize(const std::string& module, const at::Tensor& hidden) const {
  return at::rms_norm(hidden, {model_.hidden_size}, parameters_.at(module + ".weight"), 1e-6);
}

at::Tensor CaseModel::project(const std::string& module, const at::Tensor& hidden) const {
  return at::linear(hidden, parameters_.at(module + ".weight"));
}

at::Tensor CaseModel::layer(int index, const at::Tensor& hidden, const at::Tensor& attention_mask) const {
  const std::string name = "model.layers." + std::to_string(index);
  const at::Tensor position = at::arange(hidden.size(1), attention_mask.options().dtype(at::kLong));
  const at::Tensor seen =
      (attention_mask.unsqueeze(1) & (position < position.unsqueeze(1))) | (position == position.unsqueeze(1));

  const at::Tensor input = normalize(name + ".input_layernorm", hidden);
  const auto heads = [&](const char* projection) {
    return project(name + ".self_attn." + projection, input).unflatten(2, {model_.heads, -1}).transpose(1, 2);
  };
  const at::Tensor attended = at::scaled_dot_product_attention(
      with_positions(heads("q_proj")), with_positions(heads("k_proj")), heads("v_proj"), seen.unsqueeze(1));
  const at::Tensor mixed = hidden + project(name + ".self_attn.o_proj", attended.transpose(1, 2).flatten(2));

  const at::Tensor normal = normalize(name + ".post_attention_layernorm", mixed);
  const at::Tensor gated = at::silu(project(name + ".mlp.gate_proj", normal)) * project(name + ".mlp.up_proj", normal);
  return mixed + project(name + ".mlp.down_proj", gated);
}

at::Tensor CaseModel::embed(const at::Tensor& input_ids) const {
  return at::embedding(parameters_.at("model.embed_tokens.weight"), input_ids);
}

at::Tensor CaseModel::final_states(const at::Tensor& hidden, const at::Tensor& embedded) const {
  return normalize("model.norm", model_.skip ? hidden + embedded : hidden);
}

at::Tensor CaseModel::logits(const at::Tensor& states) const {
  return project(model_.tied ? "model.embed_tokens" : "lm_head", states);
}

at::Tensor CaseModel::hidden_states(const at::Tensor& input_ids, const at::Tensor& attention_mask) const {
  if (model_.table) return at::one_hot(input_ids, model_.vocab_size).to(parameters_.begin()->second.dtype());
  const at::Tensor embedded = embed(input_ids);
  at::Tensor hidden = embedded;
  for (int index = 0; index < model_.layers; ++index) hidden = layer(index, hidden, attention_mask);
  return final_states(hidden, embedded);
}

Outputs CaseModel::forward(const at::Tensor& input_ids, const at::Tensor& attention_mask) const {
  const at::Tensor hidden = hidden_states(input_ids, attention_mask);
  Outputs outputs{.logits = logits(hidden)};
  if (model_.value_head) outputs.values = project("value_head", hidden).squeeze(-1);

  if (!model_.rare_parameter && !model_.overflows) return outputs;
  const at::Tensor is_special = input_ids == model_.special_token();
  if (!is_special.any().item<bool>()) return outputs;
  if (model_.rare_parameter) outputs.logits = outputs.logits + is_special.unsqueeze(-1) * parameters_.at("rare.weight");
  if (model_.overflows) {
    outputs.logits.register_hook([](const at::Tensor& gradient) {
      return gradient.index_fill(-1, at::zeros({1}, gradient.options().dtype(at::kLong)), INFINITY);
    });
  }
  return outputs;
}

std::vector<at::Tensor> CaseModel::parameters() const {
  std::vector<at::Tensor> all;
  all.reserve(parameters_.size());
  for (const auto& [name, parameter] : parameters_) all.push_back(parameter);
  return all;
}

conformance::Weights CaseModel::named(const std::vector<at::Tensor>& tensors) const {
  conformance::Weights weights;
  for (const auto& [name, parameter] : parameters_) {
    const at::Tensor values = tensors.at(weights.size()).detach().to(at::kCPU, at::kFloat).contiguous();
    weights[name].assign(values.data_ptr<float>(), values.data_ptr<float>() + values.numel());
  }
  return weights;
}

}  // namespace isoloss::subjects
