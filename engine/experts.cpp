#include "isoloss/engine/experts.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "isoloss/kernels/torch/checks.h"

namespace isoloss::engine {
namespace {

// [N, E]. Selecting keeps a NaN in the padding out of the gradient.
at::Tensor routed_logits(const char* op, const at::Tensor& logits, const at::Tensor& routed, int64_t top_k) {
  ops::check_kind(op, {"router_logits", logits});
  ops::check_kind(op, {"routed", routed, ops::Kind::kMask});
  TORCH_CHECK_VALUE(logits.dim() > 1 && logits.sizes().slice(0, logits.dim() - 1) == routed.sizes(), op,
                    ": router_logits must have the shape of routed and one more dimension, but got ", logits.sizes(),
                    " and ", routed.sizes());
  TORCH_CHECK_VALUE(1 <= top_k && top_k <= logits.size(-1), op, ": top_k must be in [1, ", logits.size(-1),
                    "], but is ", top_k);
  return logits.index({routed});
}

}  // namespace

at::Tensor expert_counts(const at::Tensor& router_logits, const at::Tensor& routed, const RouterOptions& options) {
  const at::Tensor logits = routed_logits("expert_counts", router_logits, routed, options.top_k).detach();
  return std::get<1>(logits.topk(options.top_k)).flatten().bincount({}, logits.size(1));
}

Loss load_balancing_loss(const at::Tensor& router_logits, const at::Tensor& routed, const at::Tensor& step_counts,
                         const RouterOptions& options) {
  constexpr const char* kOp = "load_balancing_loss";
  const at::Tensor logits = routed_logits(kOp, router_logits, routed, options.top_k);
  const int64_t tokens = logits.size(0);
  const int64_t experts = logits.size(1);
  ops::check_kind(kOp, {"step_counts", step_counts, ops::Kind::kIds});
  TORCH_CHECK_VALUE(step_counts.dim() == 1 && step_counts.size(0) == experts, kOp,
                    ": step_counts must have the shape [", experts, "], but got ", step_counts.sizes());
  const auto choices = step_counts.sum().item<int64_t>();
  TORCH_CHECK_VALUE(choices >= tokens * options.top_k, kOp, ": step_counts must include this micro-batch's ",
                    tokens * options.top_k, " choices, but add up to ", choices);

  const at::ScalarType dtype =
      options.compute_fp32_loss ? at::promote_types(logits.scalar_type(), at::kFloat) : logits.scalar_type();
  const at::Tensor fractions = step_counts.to(at::kDouble) * options.top_k / std::max<int64_t>(choices, 1);
  const at::Tensor probabilities = logits.softmax(1, dtype).sum(0) / std::max<int64_t>(tokens, 1);
  return {experts * (fractions.to(probabilities.options()) * probabilities).sum(), tokens};
}

}  // namespace isoloss::engine
