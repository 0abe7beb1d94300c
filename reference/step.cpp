#include "isoloss/reference/step.h"

#include <ATen/ATen.h>

namespace isoloss::reference {

Step unsplit_step(const Model& model, const Weights& weights, const Batch& batch, const at::Tensor& shares,
                  const LossChoice& choice) {
  Weights leaves;
  for (const auto& [name, weight] : weights) leaves[name] = weight.detach().requires_grad_();

  const at::Tensor losses = sample_losses(choice, model, leaves, batch);
  const at::Tensor loss = (shares.to(losses.dtype()) * losses).sum();
  loss.backward();

  Step step{.loss = loss.item<double>(), .sample_losses = losses.detach()};
  for (const auto& [name, leaf] : leaves)
    step.gradient[name] = leaf.grad().defined() ? leaf.grad() : at::zeros_like(leaf);
  return step;
}

}  // namespace isoloss::reference
