#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>
#include <vector>

#include "isoloss/engine/evaluation.h"
#include "isoloss/engine/grad_scaler.h"
#include "isoloss/engine/losses.h"
#include "isoloss/engine/means.h"
#include "isoloss/engine/shares.h"
#include "isoloss/engine/tensor_peers.h"
#include "isoloss/engine/updater.h"
#include "isoloss/engine/window.h"

namespace isoloss::engine {

// All ranks give the same options, each with its own handle on the group and its own buffers.
struct EngineOptions {
  // The data-parallel replicas: in process, Gloo or NCCL. Without a group the engine is the only replica.
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  GradScaler scaler = GradScaler::fixed(1);
  std::optional<double> max_grad_norm;  // of the unscaled gradient of the whole step
  Schedule schedule;
  int64_t bucket_bytes = int64_t{25} << 20;  // the most in one all-reduce, unless a single gradient is larger
  // Model state that the optimizer does not hold. It starts from rank 0's values and is part of a checkpoint.
  std::vector<at::Tensor> buffers;
  Axes axes;  // for tensor and context parallelism
};

// The same on every rank.
struct StepResult : StepLoss {
  double grad_norm = 0;  // unscaled and before clipping; infinite after an overflow
  bool skipped = false;  // after an overflow or without a target: weights, optimizer and schedule are as they were
};

// Gradient accumulation and data parallelism whose loss and update do not depend on the split.
//
//   engine.begin_step(Window::token_mean(target_counts));
//   for (const Batch& batch : batches) engine.backward(causal_lm_loss(model(batch.input_ids), batch.labels));
//   const double loss = engine.step().loss;
//
// Every rank calls the constructor, `begin_step`, `step`, `evaluate`, `sum_over_ranks`, `save` and `load`, which
// communicate. Windows may differ in length. A call that is out of order or has a bad argument throws c10::Error and
// changes nothing.
class Engine {
 public:
  // Trains the parameters of `optimizer`, which must outlive the engine, starting from rank 0's values. While the
  // engine lives, the optimizer holds an fp32 master in the place of each bf16 or fp16 parameter.
  explicit Engine(torch::optim::Optimizer& optimizer, EngineOptions options = {});

  // Calls a module or a function, and returns exactly what it returns.
  template <typename Model, typename... Inputs>
  decltype(auto) forward(Model&& model, Inputs&&... inputs) const {
    if constexpr (std::invocable<Model, Inputs...>) {
      return std::invoke(std::forward<Model>(model), std::forward<Inputs>(inputs)...);
    } else if constexpr (requires { model->forward(std::forward<Inputs>(inputs)...); }) {
      return model->forward(std::forward<Inputs>(inputs)...);
    } else {
      return model.forward(std::forward<Inputs>(inputs)...);
    }
  }

  // Clears the gradients and adds up the counts of all ranks, so that each micro-batch's share is known beforehand.
  void begin_step(Window window);

  // The next micro-batch's share of the step's loss, given its unscaled mean losses. Shares add up over a window and
  // are averaged over ranks, so with equal counts a share is the weighted loss divided by the window's length.
  //
  // In a token mean, a `Loss` must have as many targets as `begin_step` was told. A term without a target adds nothing,
  // even if its mean is NaN, and may be left out.
  at::Tensor scale_loss(const Losses& losses) const;
  at::Tensor scale_loss(const Loss& loss) const;
  at::Tensor scale_loss(const at::Tensor& mean) const;

  // Takes what `scale_loss` takes, accumulates the gradient of the share, and returns the share, detached.
  at::Tensor backward(const Losses& losses);
  at::Tensor backward(const Loss& loss);
  at::Tensor backward(const at::Tensor& mean);

  // Averages the gradients over the ranks, unscales and clips them, and updates the weights.
  StepResult step();

  // The mean over all targets of all ranks, where `loss_of(batch)` gives a `Loss`. It runs without autograd. Ranks may
  // have different numbers of batches, or none.
  template <typename Batches, typename LossOf>
  Mean evaluate(Batches&& batches, LossOf loss_of) const {
    const auto losses_of = [&](auto&& batch) { return Losses{{kOnlyTerm, loss_of(batch)}}; };
    return evaluate({kOnlyTerm}, std::forward<Batches>(batches), losses_of).at(kOnlyTerm);
  }

  // The same for several terms, where `losses_of(batch)` gives `Losses`.
  template <typename Batches, typename LossesOf>
  Means evaluate(const std::vector<std::string>& names, Batches&& batches, LossesOf losses_of) const {
    const c10::NoGradGuard no_grad;
    Evaluation evaluation(*group_, names, device());
    for (auto&& batch : batches) evaluation.add(losses_of(batch));
    return evaluation.means();
  }

  // The sum of a tensor over all replicas and context ranks, for a loss that needs a statistic of the whole step. It
  // has no gradient.
  at::Tensor sum_over_ranks(const at::Tensor& tensor) const;

  // Between steps, rank 0 writes weights, masters, buffers, optimizer, scaler and schedule position. The file is
  // replaced whole or not at all. Each tensor rank has a file of its own, whose name ends in `.tensor-R-of-N`.
  void save(const std::filesystem::path& path) const;

  // Between steps, every rank reads what `save` wrote, with any number of replicas and context ranks. If one rank
  // cannot, all of them throw.
  void load(const std::filesystem::path& path);

  // What the optimizer updates, in the order of its parameters: fp32 masters, or the parameters that need none.
  const std::vector<at::Tensor>& master_weights() const { return updater_.weights().masters(); }
  const GradScaler& scaler() const { return updater_.scaler(); }
  int64_t updates() const { return updater_.updates(); }  // steps that were not skipped

 private:
  at::Device device() const { return master_weights().front().device(); }
  const Shares& open_step(const char* op) const;
  void check_between_steps(const char* op) const;

  c10::intrusive_ptr<c10d::ProcessGroup> group_;  // the replicas and their context ranks, which hold the same weights
  Axes axes_;
  int64_t bucket_bytes_;
  std::vector<at::Tensor> buffers_;
  Updater updater_;
  std::optional<TensorPeers> peers_;
  std::optional<Shares> shares_;  // of the open step
};

}  // namespace isoloss::engine
