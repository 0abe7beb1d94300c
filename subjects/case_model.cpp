#include "isoloss/subjects/case_model.h"

#include <ATen/ATen.h>

#include <array>
#include <cmath>

namespace isoloss::subjects {
namespace {

// Rotary position embedding of x [B, heads, T, D], whose first position is `first`.
at::Tensor with_positions(const at::Tensor& x, int64_t first) {
  const int64_t length = x.size(2);
  const int64_t half = x.size(3) / 2;
  std::vector<float> angles;
  for (int64_t t = first; t < first + length; ++t) {
    for (int64_t i = 0; i < 2 * half; ++i) {
      const double exponent = static_cast<double>(i % half) / static_cast<double>(half);
      angles.push_back(static_cast<float>(static_cast<double>(t) / std::pow(10000.0, exponent)));
    }
  }
  const at::Tensor angle = at::tensor(angles).view({length, -1}).to(x.device());
  const std::vector<at::Tensor> halves = x.chunk(2, -1);
  return x * angle.cos().to(x.dtype()) + at::cat({-halves[1], halves[0]}, -1) * angle.sin().to(x.dtype());
}

int rank_in(const engine::GroupHandle& group) { return group ? group->getRank() : 0; }
int size_of(const engine::GroupHandle& group) { return group ? group->getSize() : 1; }

// The dimension along which the tensor ranks split a matrix.
int64_t split_of(const std::string& name) {
  return name.ends_with("o_proj.weight") || name.ends_with("down_proj.weight") ? 1 : 0;
}

}  // namespace

CaseModel::CaseModel(const conformance::Case& c, const conformance::Weights& weights, at::Device device,
                     engine::Axes axes)
    : model_(c.model), axes_(std::move(axes)) {
  const int ranks = size_of(axes_.tensor);
  first_token_ = static_cast<int64_t>(rank_in(axes_.tensor)) * ((model_.vocab_size + ranks - 1) / ranks);
  const at::ScalarType dtype = std::array{at::kFloat, at::kBFloat16, at::kHalf}.at(static_cast<size_t>(c.dtype));
  for (const auto& [name, values] : weights) {
    at::Tensor parameter = at::tensor(values, at::kDouble);
    if (name.ends_with("down_proj.weight")) {
      parameter = parameter.view({model_.hidden_size, -1});
    } else if (!name.ends_with("norm.weight") && name != "rare.weight") {
      parameter = parameter.view({-1, model_.hidden_size});
    }
    if (parameter.dim() == 2) parameter = parameter.chunk(ranks, split_of(name)).at(rank_in(axes_.tensor)).contiguous();
    parameters_[name] = parameter.to(device, dtype).requires_grad_();
    (parameter.dim() == 2 ? axes_.sharded : axes_.partial).push_back(parameters_[name]);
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
  const int64_t first = rank_in(axes_.context) * attention_mask.size(1);
  const at::Tensor mask = engine::join_slices(attention_mask.to(at::kInt), 1, axes_.context) != 0;
  const at::Tensor position = at::arange(mask.size(1), mask.options().dtype(at::kLong));
  const at::Tensor own = engine::slice_of(position, 0, axes_.context).unsqueeze(1);
  const at::Tensor seen = (mask.unsqueeze(1) & (position < own)) | (position == own);

  const at::Tensor input = engine::join_slices(normalize(name + ".input_layernorm", hidden), 1, axes_.tensor);
  const auto heads = [&](const char* projection) {
    return project(name + ".self_attn." + projection, input)
        .unflatten(2, {-1, model_.hidden_size / model_.heads})
        .transpose(1, 2);
  };
  const at::Tensor keys = engine::join_slices(with_positions(heads("k_proj"), first), 2, axes_.context);
  const at::Tensor values = engine::join_slices(heads("v_proj"), 2, axes_.context);
  const at::Tensor attended =
      at::scaled_dot_product_attention(with_positions(heads("q_proj"), first), keys, values, seen.unsqueeze(1));
  const at::Tensor mixed =
      hidden +
      engine::sum_to_slice(project(name + ".self_attn.o_proj", attended.transpose(1, 2).flatten(2)), 1, axes_.tensor);

  const at::Tensor normal = engine::join_slices(normalize(name + ".post_attention_layernorm", mixed), 1, axes_.tensor);
  const at::Tensor gated = at::silu(project(name + ".mlp.gate_proj", normal)) * project(name + ".mlp.up_proj", normal);
  return mixed + engine::sum_to_slice(project(name + ".mlp.down_proj", gated), 1, axes_.tensor);
}

at::Tensor CaseModel::embed(const at::Tensor& input_ids) const {
  const at::Tensor& table = parameters_.at("model.embed_tokens.weight");
  const at::Tensor rows = input_ids - first_token_;
  const at::Tensor is_here = (rows >= 0) & (rows < table.size(0));
  return engine::sum_to_slice(at::embedding(table, rows * is_here) * is_here.unsqueeze(-1), 1, axes_.tensor);
}

at::Tensor CaseModel::final_states(const at::Tensor& hidden, const at::Tensor& embedded) const {
  return normalize("model.norm", model_.skip ? hidden + embedded : hidden);
}

at::Tensor CaseModel::logits(const at::Tensor& states) const {
  return project(model_.tied ? "model.embed_tokens" : "lm_head", engine::join_slices(states, 1, axes_.tensor));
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
    at::Tensor whole = tensors.at(weights.size()).detach();
    if (whole.dim() == 2 && size_of(axes_.tensor) > 1) {
      // The last part of the vocabulary may be narrower.
      const bool is_vocabulary = name == "lm_head.weight" || name == "model.embed_tokens.weight";
      const int64_t widest = (model_.vocab_size + size_of(axes_.tensor) - 1) / size_of(axes_.tensor);
      if (is_vocabulary) whole = at::constant_pad_nd(whole, {0, 0, 0, widest - whole.size(0)});
      whole = engine::join_slices(whole, split_of(name), axes_.tensor);
      if (is_vocabulary) whole = whole.slice(0, 0, model_.vocab_size);
    }
    const at::Tensor values = whole.to(at::kCPU, at::kFloat).contiguous();
    weights[name].assign(values.data_ptr<float>(), values.data_ptr<float>() + values.numel());
  }
  return weights;
}

}  // namespace isoloss::subjects
