#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/engine/engine.h"
#include "isoloss/engine/pipeline/schedule.h"
#include "isoloss/engine/pipeline/stage.h"

namespace isoloss::engine {

// All ranks give the same options, each with its own handles on the groups and its own device.
struct PipelineOptions {
  // Rank i of this group runs stage i. Without it there is one stage.
  c10::intrusive_ptr<c10d::ProcessGroup> stages;
  // The ranks that run the same stage as this one. Without it there is one replica.
  c10::intrusive_ptr<c10d::ProcessGroup> replicas;
  PipelineSchedule order = PipelineSchedule::kOneFOneB;
  GradScaler scaler = GradScaler::fixed(1);
  std::optional<double> max_grad_norm;  // of the unscaled gradient of all stages, with a tied weight counted once
  Schedule schedule;                    // of the learning rate
  int64_t bucket_bytes = int64_t{25} << 20;
  // Inputs whose first dimension is not the batch, such as a [T, T] mask. Inputs without a dimension need no entry.
  std::set<std::string> unbatched;
  std::optional<at::Device> device;  // of messages; by default that of the first parameter, or the CPU without one
  Axes axes;                         // of this stage
};

// Pipeline and data parallelism whose loss and update are those of the unsplit step.
//
//   Pipeline pipeline(optimizer, my_stage, objective, {.stages = group});
//   const StepResult result = has_data ? pipeline.step(micro_batches, Window::token_mean(targets)) : pipeline.step();
//
// Every rank calls the constructor and `step`. A mistake or an exception on one rank throws c10::Error on all of them,
// and the pipeline can make another step.
class Pipeline {
 public:
  // Runs `stage` on this rank and trains the parameters of `optimizer`, which may have none and must outlive the
  // pipeline. Weights start from the first replica's, and a tied weight from that of the first stage that has it.
  Pipeline(torch::optim::Optimizer& optimizer, Stage stage, Objective objective, PipelineOptions options = {});

  // The same from a list of all stages, one for each rank. Only this rank's entry is used.
  Pipeline(torch::optim::Optimizer& optimizer, const std::vector<Stage>& stages, Objective objective,
           const PipelineOptions& options = {});

  ~Pipeline();

  // One update. `micro_batches` are the inputs that this rank has, if any. A reader uses its own copy of an input, or
  // else gets that of the first rank that has one. At least one rank of each replica gives the window, and those that
  // do agree. Replicas may have windows of different lengths. The result is the same on every rank.
  StepResult step(const std::vector<Values>& micro_batches = {}, const std::optional<Window>& window = std::nullopt);

  // The most micro-batches that were between their forward and backward pass on this rank during the last step.
  int64_t peak_live_micro_batches() const;

  // As those of `Engine`, for this rank's stage.
  const std::vector<at::Tensor>& master_weights() const;
  const GradScaler& scaler() const;
  int64_t updates() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace isoloss::engine
