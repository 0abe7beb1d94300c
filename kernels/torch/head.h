#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>

#include "isoloss/kernels/torch/steps.h"

// A linear head whose logits exist for a chunk of rows at a time.
namespace isoloss::ops {

// Of `hidden`, the weight and the bias.
using Wanted = std::array<bool, 3>;

struct Head {
  at::Tensor hidden;
  at::Tensor weight;
  std::optional<at::Tensor> bias;
  int64_t chunk_rows = 0;
  at::ScalarType product = at::kFloat;
};

// The inputs cast as torch.nn.functional.linear would have them under autocast, and the default dtype of the products.
Head head_of(const char* op, const at::Tensor& hidden, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
             const at::Tensor& labels, int64_t chunk_rows, std::optional<at::ScalarType> product);

Wanted wanted_gradients(const Head& head);

void check_head(const char* op, const Head& head, const at::Tensor& labels);

// Gives `visit` the numbers of a chunk's rows, their logits and their targets. If a gradient is wanted, it must replace
// the logits by theirs. Returns the wanted gradients in fp32; the others are empty.
using ChunkVisitor = std::function<void(const at::Tensor& index, const at::Tensor& logits, const at::Tensor& targets)>;
std::array<at::Tensor, 3> each_chunk(const Head& head, const Steps& steps, Wanted wanted, const ChunkVisitor& visit);

}  // namespace isoloss::ops
