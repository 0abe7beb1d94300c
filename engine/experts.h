#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "isoloss/engine/losses.h"

// The loss that spreads a router's tokens evenly over its E experts: E * sum(f * P). f is the number of the step's
// tokens that go to each expert over the number of tokens, and P is each expert's mean probability over them.
//
// That is a product of two means, so no weighting of the micro-batches' own losses gives it. But f has no gradient, and
// once it is known the loss is a mean over tokens. So a step takes two passes:
//
//   at::Tensor counts = at::zeros({experts}, at::kLong);
//   for (const Batch& batch : window) counts += expert_counts(route_without_gradient(batch), batch.routed);
//   counts = engine.sum_over_ranks(counts);
//   for (const Batch& batch : window) engine.backward(load_balancing_loss(route(batch), batch.routed, counts));
namespace isoloss::engine {

struct RouterOptions {
  int64_t top_k = 2;  // the experts that each token goes to
  bool compute_fp32_loss = true;
};

// [E], int64: how many tokens go to each expert, for router_logits [..., E]. `routed` [...] marks the tokens that
// count.
at::Tensor expert_counts(const at::Tensor& router_logits, const at::Tensor& routed, const RouterOptions& options = {});

// `step_counts` is the sum of `expert_counts` over all micro-batches of all ranks. The targets are the routed tokens.
Loss load_balancing_loss(const at::Tensor& router_logits, const at::Tensor& routed, const at::Tensor& step_counts,
                         const RouterOptions& options = {});

}  // namespace isoloss::engine
