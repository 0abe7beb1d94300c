#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/engine/losses.h"
#include "isoloss/engine/window.h"

namespace torch::optim {
class Optimizer;
}

namespace isoloss::engine {

struct EngineOptions {
  // The data-parallel replicas: in process, Gloo or NCCL. Without a group the engine is the only replica.
  c10::intrusive_ptr<c10d::ProcessGroup> group;
};

// The same on every rank.
struct StepResult {
  double loss = 0;    // the mean over the whole step, and 0 if nothing counted
  int64_t count = 0;  // its divisor: the targets of all ranks, or their micro-batches for a batch mean
};

// Gradient accumulation and data parallelism whose loss and update do not depend on the split.
//
//   engine.begin_step(Window::token_mean(target_counts));
//   for (const Batch& batch : batches) engine.backward(causal_lm_loss(model(batch.input_ids), batch.labels));
//   const double loss = engine.step().loss;
//
// Every rank calls the constructor, `begin_step` and `step`, which communicate. Their windows may differ in length.
// A call that is out of order or has a bad argument throws c10::Error and changes nothing.
class Engine {
 public:
  // Trains the parameters of `optimizer`, which must outlive the engine, starting from rank 0's values.
  explicit Engine(torch::optim::Optimizer& optimizer, EngineOptions options = {});

  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Clears the gradients and adds up the counts of all ranks, so that each micro-batch's share is known beforehand.
  void begin_step(Window window);

  // The next micro-batch's share of the step's loss, given its mean loss. Shares add up over a window and are averaged
  // over ranks, so with equal counts a share is the loss divided by the window's length.
  at::Tensor scale_loss(const at::Tensor& loss) const;

  // Takes the next micro-batch's unscaled mean loss, accumulates the gradient of its share, and returns that share,
  // detached. A micro-batch without a target adds nothing, even if its mean is NaN.
  at::Tensor backward(const at::Tensor& loss);

  // The same, after checking that the loss has as many targets as `begin_step` was told.
  at::Tensor backward(const Loss& loss);

  // Averages the gradients over the ranks and updates the weights. If nothing counted, the optimizer does not run.
  StepResult step();

 private:
  struct OpenStep {
    Window window;
    int64_t total_count;  // over all ranks
    at::Tensor loss;      // the sum of this rank's shares so far, in float64
    size_t done = 0;      // micro-batches
  };

  // The count of the micro-batch that is due. Throws in the name of `op` if none is.
  int64_t next_count(const char* op) const;

  torch::optim::Optimizer& optimizer_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  std::vector<at::Tensor> parameters_;
  std::optional<OpenStep> step_;
};

}  // namespace isoloss::engine
