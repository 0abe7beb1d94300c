// One rank of pipeline_gloo.py. The torch wheel has no Gloo headers, so Python makes the groups and loads this module.
#include <torch/optim/sgd.h>

#include <cmath>
#include <iostream>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "isoloss/engine/pipeline/pipeline.h"

namespace isoloss::engine {
namespace {

void check_raises(const std::string& text, const std::function<void()>& call) {
  std::string message = "nothing";
  try {
    call();
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  }
  TORCH_CHECK(message.find(text) != std::string::npos, "expected '", text, "', but got ", message);
}

// Every stage multiplies by one tied weight w, so the loss is w^stages times the mean of the labels that count.
void check_rank(const PipelineOptions& options) {
  const int index = options.stages->getRank(), stages = options.stages->getSize();
  const int replica = options.replicas->getRank(), replicas = options.replicas->getSize();
  const at::Tensor weight = at::full({}, 1 + index + replica, at::kDouble).requires_grad_();
  const std::string from = c10::str("x", index), to = c10::str("x", index + 1), last = c10::str("x", stages);
  int calls_until_failure = index == 1 && replica == 0 ? 2 : -1;

  Stage stage{.reads = {from}, .writes = {to}, .checkpoint = index == 0, .tied = {{"w", weight}}};
  if (index == 0) stage.writes.push_back("mask");
  stage.forward = [&](const Values& in) {
    TORCH_CHECK(--calls_until_failure != 0, "broken");
    Values out{{to, in.at(from) * weight}};
    if (index == 0) out["mask"] = in.at(from).gt(0);
    return out;
  };
  const Objective objective{{last, "mask", "labels"}, [&](const Values& in) {
                              const at::Tensor kept = (in.at(last) * in.at("labels")).masked_select(in.at("mask"));
                              return Losses{{kOnlyTerm, {kept.mean(), kept.numel()}}};
                            }};
  torch::optim::SGD optimizer({weight}, 0.5);
  Pipeline pipeline(optimizer, stage, objective, options);

  // Micro-batch n has n labels of value n. Replica r has 3 + r micro-batches.
  std::vector<Values> batches;
  std::vector<int64_t> counts;
  double sum = 0, count = 0;
  for (int r = 0; r < replicas; ++r) {
    for (int n = 1; n <= 3 + r; ++n) {
      sum += n * n;
      count += n;
      if (r != replica || index != 0) continue;
      batches.push_back({{"x0", at::arange(n + 1).gt(0).to(at::kDouble)}, {"labels", at::full({n + 1}, n, at::kLong)}});
      counts.push_back(n);
    }
  }
  const auto window = index == 0 ? std::optional(Window::token_mean(counts)) : std::nullopt;
  check_raises("nobody supplies or writes 'labels'", [&] { pipeline.step({}, window); });
  check_raises("stage 1 failed in the forward pass of micro-batch 1: broken", [&] { pipeline.step(batches, window); });

  const StepResult result = pipeline.step(batches, window);
  const double loss = sum / count, gradient = stages * loss;
  TORCH_CHECK(std::abs(result.loss - loss) < 1e-12, "loss ", result.loss, ", expected ", loss);
  TORCH_CHECK(std::abs(result.grad_norm - gradient) < 1e-12, "norm ", result.grad_norm, ", expected ", gradient);
  TORCH_CHECK(std::abs(weight.item<double>() - (1 - 0.5 * gradient)) < 1e-12, "weight ", weight.item<double>());
}

}  // namespace
}  // namespace isoloss::engine

extern "C" __attribute__((visibility("default"))) int run_rank(const char* stages, const char* replicas) {
  using isoloss::engine::PipelineSchedule;
  try {
    for (const PipelineSchedule order : {PipelineSchedule::kGPipe, PipelineSchedule::kOneFOneB}) {
      isoloss::engine::check_rank({c10d::resolve_process_group(stages), c10d::resolve_process_group(replicas), order});
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
