#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "isoloss/engine/grad_scaler.h"
#include "isoloss/engine/master_weights.h"

namespace isoloss::engine {

// The factor on every learning rate of the optimizer, given the number of updates made so far.
using Schedule = std::function<double(int64_t updates)>;

// Divides the gradients of `parameters` by `scale` and returns the sum of their squares, which is infinite after an
// overflow. Sums of disjoint parameters add up, so one number tells other ranks both. Sparse gradients become dense.
double unscale_gradients(const std::vector<at::Tensor>& parameters, double scale);

// Turns the gradients on the master weights into new weights. It does not communicate: the caller gives every rank's
// updater the same norm, and so all of them clip, update or skip alike.
class Updater {
 public:
  Updater(torch::optim::Optimizer& optimizer, GradScaler scaler, std::optional<double> max_grad_norm,
          Schedule schedule);

  // The schedule's factor for the next update. Throws if it is negative or not finite.
  double lr_factor() const;

  // Clips the unscaled gradients, whose global norm is `norm`, and runs the optimizer. If `norm` is not finite, only
  // the scaler changes. Returns whether the weights were updated.
  bool update(double norm, double lr_factor);

  void restore(const GradScaler& scaler, int64_t updates);

  torch::optim::Optimizer& optimizer() const { return optimizer_; }
  const MasterWeights& weights() const { return weights_; }
  const GradScaler& scaler() const { return scaler_; }
  int64_t updates() const { return updates_; }

 private:
  void clip(double norm) const;
  void run_optimizer(double lr_factor);

  torch::optim::Optimizer& optimizer_;
  MasterWeights weights_;
  GradScaler scaler_;
  std::optional<double> max_grad_norm_;
  Schedule schedule_;
  int64_t updates_ = 0;
};

}  // namespace isoloss::engine
