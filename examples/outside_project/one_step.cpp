#include <ATen/ops/zeros.h>
#include <isoloss/engine/engine.h>
#include <isoloss/kernels/backend.h>
#include <torch/optim/sgd.h>

#include <iostream>

int main() {
  using namespace isoloss::engine;
  const at::Tensor logits = at::zeros({1, 3, 4}).requires_grad_();
  const at::Tensor labels = at::zeros({1, 3}, at::kLong);
  torch::optim::SGD optimizer({logits}, 1);
  Engine engine(optimizer);
  engine.begin_step(Window::token_mean({causal_lm_targets(labels)}));
  engine.backward(causal_lm_loss(logits, labels));
  std::cout << "loss " << engine.step().loss << " on " << isoloss::kernels::cpu::instruction_set() << '\n';
}
