#include "isoloss/reference/model.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <limits>
#include <vector>

namespace isoloss::reference {
namespace {

constexpr double kNormEpsilon = 1e-6;
constexpr double kRopeBase = 10000;

std::string layer_prefix(int64_t layer) { return "model.layers." + std::to_string(layer) + "."; }

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight) {
  return weight * x / (x.square().mean(-1, /*keepdim=*/true) + kNormEpsilon).sqrt();
}

// Turns each pair (x[i], x[i + D/2]) of x [B, heads, T, D] by the angle t / base^(2i / D).
at::Tensor rotate(const at::Tensor& x) {
  const int64_t half = x.size(-1) / 2;
  const at::Tensor frequency = at::pow(kRopeBase, -at::arange(half, at::kDouble) / half);
  const at::Tensor angle = at::outer(at::arange(x.size(-2), at::kDouble), frequency);
  const at::Tensor cos = angle.cos().to(x.dtype());
  const at::Tensor sin = angle.sin().to(x.dtype());
  const at::Tensor first = x.slice(-1, 0, half);
  const at::Tensor second = x.slice(-1, half);
  return at::cat({first * cos - second * sin, second * cos + first * sin}, -1);
}

// A position sees the unmasked positions before it, and always itself, which keeps padded rows finite.
at::Tensor visible_positions(const at::Tensor& attention_mask) {
  const int64_t length = attention_mask.size(1);
  const at::Tensor earlier = at::ones({length, length}, at::kBool).tril();
  return (earlier & attention_mask.view({-1, 1, 1, length})) | at::eye(length, at::kBool);
}

at::Tensor attention(const Model& model, const Weights& weights, const std::string& prefix, const at::Tensor& x,
                     const at::Tensor& visible) {
  const auto heads = [&](const char* name) {
    return at::linear(x, weights.at(prefix + name)).unflatten(-1, {model.heads, -1}).transpose(1, 2);
  };
  const at::Tensor query = rotate(heads("q_proj.weight"));
  const at::Tensor key = rotate(heads("k_proj.weight"));
  const at::Tensor scores = at::matmul(query, key.transpose(-1, -2)) / std::sqrt(query.size(-1));
  const at::Tensor shares = scores.masked_fill(~visible, -std::numeric_limits<double>::infinity()).softmax(-1);
  const at::Tensor mixed = at::matmul(shares, heads("v_proj.weight")).transpose(1, 2).flatten(2);
  return at::linear(mixed, weights.at(prefix + "o_proj.weight"));
}

at::Tensor feed_forward(const Weights& weights, const std::string& prefix, const at::Tensor& x) {
  const at::Tensor gate = at::silu(at::linear(x, weights.at(prefix + "gate_proj.weight")));
  const at::Tensor up = at::linear(x, weights.at(prefix + "up_proj.weight"));
  return at::linear(gate * up, weights.at(prefix + "down_proj.weight"));
}

at::Tensor llama_hidden(const Model& model, const Weights& weights, const at::Tensor& input_ids,
                        const at::Tensor& attention_mask) {
  const at::Tensor visible = visible_positions(attention_mask);
  const at::Tensor embedded = at::embedding(weights.at("model.embed_tokens.weight"), input_ids);
  at::Tensor x = embedded;
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    const std::string prefix = layer_prefix(layer);
    x = x + attention(model, weights, prefix + "self_attn.", rms_norm(x, weights.at(prefix + "input_layernorm.weight")),
                      visible);
    x = x + feed_forward(weights, prefix + "mlp.", rms_norm(x, weights.at(prefix + "post_attention_layernorm.weight")));
  }
  return rms_norm(model.skip ? x + embedded : x, weights.at("model.norm.weight"));
}

}  // namespace

std::map<std::string, std::vector<int64_t>> parameter_shapes(const Model& model) {
  const int64_t hidden = model.hidden_size;
  std::map<std::string, std::vector<int64_t>> shapes;
  if (!model.tied) shapes["lm_head.weight"] = {model.vocab_size, hidden};
  if (model.value_head) shapes["value_head.weight"] = {1, hidden};
  if (model.rare_parameter) shapes["rare.weight"] = {model.vocab_size};
  if (model.table) return shapes;
  shapes["model.embed_tokens.weight"] = {model.vocab_size, hidden};
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    const std::string prefix = layer_prefix(layer);
    shapes[prefix + "input_layernorm.weight"] = {hidden};
    for (const char* projection : {"q", "k", "v", "o"}) {
      shapes[prefix + "self_attn." + projection + "_proj.weight"] = {hidden, hidden};
    }
    shapes[prefix + "post_attention_layernorm.weight"] = {hidden};
    shapes[prefix + "mlp.gate_proj.weight"] = {model.intermediate_size, hidden};
    shapes[prefix + "mlp.up_proj.weight"] = {model.intermediate_size, hidden};
    shapes[prefix + "mlp.down_proj.weight"] = {hidden, model.intermediate_size};
  }
  shapes["model.norm.weight"] = {hidden};
  return shapes;
}

Weights initial_weights(const Model& model, uint64_t seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  Weights weights;
  for (const auto& [name, shape] : parameter_shapes(model)) {
    const at::Tensor draw = at::randint(-64, 64, shape, generator, at::kLong).to(at::kDouble) / 64;
    if (name.ends_with("norm.weight")) {
      weights[name] = 1 + draw / 2;
    } else if (model.table && name == "lm_head.weight") {
      weights[name] = 4 * draw;
    } else {
      weights[name] = name.ends_with("proj.weight") ? draw / 2 : draw;
    }
  }
  return weights;
}

Outputs forward(const Model& model, const Weights& weights, const at::Tensor& input_ids,
                const at::Tensor& attention_mask) {
  const at::Tensor& head = weights.at(model.tied ? "model.embed_tokens.weight" : "lm_head.weight");
  const at::Tensor hidden = model.table ? at::one_hot(input_ids, model.vocab_size).to(head.dtype())
                                        : llama_hidden(model, weights, input_ids, attention_mask);
  Outputs outputs{.logits = at::linear(hidden, head)};
  if (model.value_head) outputs.values = at::linear(hidden, weights.at("value_head.weight")).squeeze(-1);
  if (model.rare_parameter) {
    outputs.logits = outputs.logits + (input_ids == model.vocab_size - 1).unsqueeze(-1) * weights.at("rare.weight");
  }
  return outputs;
}

}  // namespace isoloss::reference
