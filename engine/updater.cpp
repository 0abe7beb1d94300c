#include "isoloss/engine/updater.h"

#include <c10/util/ScopeExit.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/optimizer.h>

#include <cmath>
#include <limits>
#include <utility>

#include "isoloss/kernels/torch/multi_tensor.h"

namespace isoloss::engine {
namespace {

constexpr double kClipEpsilon = 1e-6;  // as in torch.nn.utils.clip_grad_norm_

std::vector<at::Tensor> dense_gradients(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.layout() != at::kStrided) gradient = gradient.to_dense();
    gradients.push_back(gradient);
  }
  return gradients;
}

}  // namespace

double unscale_gradients(const std::vector<at::Tensor>& parameters, double scale) {
  const auto [non_finite, squares] = ops::unscale_check_norm(dense_gradients(parameters), 1 / scale);
  return non_finite ? std::numeric_limits<double>::infinity() : squares;
}

Updater::Updater(torch::optim::Optimizer& optimizer, GradScaler scaler, std::optional<double> max_grad_norm,
                 Schedule schedule)
    : optimizer_(optimizer),
      weights_(optimizer),
      scaler_(scaler),
      max_grad_norm_(max_grad_norm),
      schedule_(std::move(schedule)) {
  TORCH_CHECK_VALUE(max_grad_norm.value_or(1) > 0, "Engine: max_grad_norm must be positive, but is ",
                    max_grad_norm.value_or(1));
  TORCH_CHECK_VALUE(!dynamic_cast<torch::optim::LBFGS*>(&optimizer),
                    "Engine: the optimizer must work from one gradient a step, but L-BFGS evaluates the loss again");
}

double Updater::lr_factor() const {
  const double factor = schedule_ ? schedule_(updates_) : 1;
  TORCH_CHECK_VALUE(std::isfinite(factor) && factor >= 0,
                    "step: the schedule must give a finite factor that is not negative, but after ", updates_,
                    " updates it gives ", factor);
  return factor;
}

bool Updater::update(double norm, double lr_factor) {
  const bool overflowed = !std::isfinite(norm);
  if (!overflowed) {
    clip(norm);
    weights_.adopt_changes();
    run_optimizer(lr_factor);
    weights_.copy_to_parameters();
    ++updates_;
  }
  scaler_.update(overflowed);
  return !overflowed;
}

void Updater::restore(const GradScaler& scaler, int64_t updates) {
  scaler_ = scaler;
  updates_ = updates;
}

void Updater::clip(double norm) const {
  if (!max_grad_norm_) return;
  const double factor = *max_grad_norm_ / (norm + kClipEpsilon);
  if (factor >= 1) return;
  const std::vector<at::Tensor> gradients = dense_gradients(weights_.masters());
  ops::scale_accumulate(gradients, gradients, factor, /*accumulate=*/false);
}

// Between steps the optimizer holds its base rates, so that the schedule's only state is the number of updates.
void Updater::run_optimizer(double lr_factor) {
  auto& groups = optimizer_.param_groups();
  std::vector<double> base_rates;
  const auto reset = c10::make_scope_exit([&] {
    for (size_t i = 0; i < base_rates.size(); ++i) groups[i].options().set_lr(base_rates[i]);
  });
  if (lr_factor != 1) {
    for (auto& group : groups) group.options().set_lr(lr_factor * base_rates.emplace_back(group.options().get_lr()));
  }
  optimizer_.step();
}

}  // namespace isoloss::engine
