#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace isoloss::reference {

// The case model: a tiny Llama, whose parameters have the names and shapes of Hugging Face's LlamaForCausalLM.
struct Model {
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  bool tied = false;  // The head is the embedding matrix, and there is no lm_head.weight.
  bool skip = false;  // The embeddings are added again before the last norm.
  // A lookup table instead: the hidden state is the token as a one-hot vector, so outputs are exact in any dtype.
  bool table = false;
  bool value_head = false;      // A second head, with one value for each position.
  bool rare_parameter = false;  // rare.weight is added to the logits wherever the vocabulary's last token stands.
};

using Weights = std::map<std::string, at::Tensor>;

std::map<std::string, std::vector<int64_t>> parameter_shapes(const Model& model);

// Float64 weights that bf16 and fp16 also hold exactly. They are far larger than a fresh model's, so that tokens'
// losses differ widely and attention depends on the mask.
Weights initial_weights(const Model& model, uint64_t seed);

struct Outputs {
  at::Tensor logits;  // [B, T, V]
  at::Tensor values;  // [B, T], if there is a value head
};

// In the weights' dtype, for input_ids [B, T] and a boolean attention_mask [B, T].
Outputs forward(const Model& model, const Weights& weights, const at::Tensor& input_ids,
                const at::Tensor& attention_mask);

}  // namespace isoloss::reference
