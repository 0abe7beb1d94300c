#include "isoloss/reference/step.h"

#include <ATen/ATen.h>

#include "isoloss/reference/cross_entropy.h"

namespace isoloss::reference {

Step unsplit_step(const Model& model, const Weights& weights, const Batch& batch, const at::Tensor& shares) {
  Weights leaves;
  for (const auto& [name, weight] : weights) leaves[name] = weight.detach().requires_grad_();

  const at::Tensor output = logits(model, leaves, batch.input_ids, batch.attention_mask);
  const at::ScalarType loss_dtype = at::promote_types(output.scalar_type(), at::kFloat);
  const at::Tensor sample_losses = next_token_losses(output.to(loss_dtype), batch.labels).sum(1);
  const at::Tensor loss = (shares.to(loss_dtype) * sample_losses).sum();
  loss.backward();

  Step step{.loss = loss.item<double>(), .sample_losses = sample_losses.detach()};
  for (const auto& [name, leaf] : leaves) step.gradient[name] = leaf.grad();
  return step;
}

}  // namespace isoloss::reference
