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
};

using Weights = std::map<std::string, at::Tensor>;

std::map<std::string, std::vector<int64_t>> parameter_shapes(const Model& model);

// Float64 weights that bf16 and fp16 also hold exactly. They are far larger than a fresh model's, so that tokens'
// losses differ widely and attention depends on the mask.
Weights initial_weights(const Model& model, uint64_t seed);

// Logits [B, T, V] in the weights' dtype, for input_ids [B, T] and a boolean attention_mask [B, T].
at::Tensor logits(const Model& model, const Weights& weights, const at::Tensor& input_ids,
                  const at::Tensor& attention_mask);

}  // namespace isoloss::reference
