#include "isoloss/engine/engine.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/optim/optimizer.h>

#include <numeric>
#include <utility>

#include "isoloss/engine/comm/in_process.h"
#include "isoloss/engine/replicas.h"

namespace isoloss::engine {
namespace {

std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> parameters;
  for (const auto& group : optimizer.param_groups()) {
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  }
  return parameters;
}

void check_loss(const char* op, const at::Tensor& loss) {
  TORCH_CHECK_VALUE(loss.defined(), op, ": the loss must be a scalar, but is undefined");
  TORCH_CHECK_VALUE(loss.dim() == 0, op, ": the loss must be a scalar, but has shape ", loss.sizes());
  TORCH_CHECK_VALUE(loss.is_floating_point(), op, ": the loss must be floating-point, but is ", loss.scalar_type());
}

// The step's divisor. The same message counts the ranks that want a token mean.
int64_t total_count(c10d::ProcessGroup& group, const Window& window, at::Device device) {
  const int64_t count = std::reduce(window.counts().begin(), window.counts().end(), int64_t{0});
  const int64_t by_token = window.reduction() == Reduction::kTokenMean;
  const at::Tensor totals = all_reduce(group, at::tensor({count, by_token}).to(device)).cpu();
  const int64_t ranks_by_token = totals.const_data_ptr<int64_t>()[1];
  TORCH_CHECK_VALUE(ranks_by_token == 0 || ranks_by_token == group.getSize(),
                    "begin_step: all ranks must use one reduction, but ", ranks_by_token, " of ", group.getSize(),
                    " gave a token mean");
  return totals.const_data_ptr<int64_t>()[0];
}

}  // namespace

Engine::Engine(torch::optim::Optimizer& optimizer, EngineOptions options)
    : optimizer_(optimizer),
      group_(options.group ? std::move(options.group) : one_rank_group()),
      parameters_(parameters_of(optimizer)) {
  TORCH_CHECK_VALUE(!parameters_.empty(), "Engine: the optimizer must have a parameter, but has none");
  copy_from_rank_0(*group_, parameters_);
}

void Engine::begin_step(Window window) {
  TORCH_CHECK(!step_, "begin_step: the previous step must end with `step`, but is still open after ", step_->done,
              " of ", step_->window.counts().size(), " micro-batches");
  const size_t parameter_count = parameters_of(optimizer_).size();
  TORCH_CHECK(parameter_count == parameters_.size(), "begin_step: the optimizer must keep its ", parameters_.size(),
              " parameters, but now has ", parameter_count, "; make a new engine for it");

  const at::Device device = parameters_.front().device();
  const int64_t total = total_count(*group_, window, device);
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  step_ = OpenStep{std::move(window), total, at::zeros({}, at::device(device).dtype(at::kDouble))};
}

at::Tensor Engine::scale_loss(const at::Tensor& loss) const {
  const int64_t count = next_count("scale_loss");
  check_loss("scale_loss", loss);
  const at::Tensor mean = loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat));
  // The mean of nothing may be NaN, which a factor of 0 would keep.
  if (count == 0) return mean.clone().zero_();
  const double count_per_rank = static_cast<double>(step_->total_count) / group_->getSize();
  return mean.mul(static_cast<double>(count) / count_per_rank);
}

at::Tensor Engine::backward(const at::Tensor& loss) {
  const bool counts = next_count("backward") > 0;
  check_loss("backward", loss);
  TORCH_CHECK_VALUE(!counts || loss.requires_grad(), "backward: the loss must require a gradient, but is detached");

  const at::Tensor share = scale_loss(loss);
  if (counts) share.backward();
  step_->loss.add_(share.detach().to(step_->loss.device()));
  ++step_->done;
  return share.detach();
}

at::Tensor Engine::backward(const Loss& loss) {
  const int64_t count = next_count("backward");
  TORCH_CHECK_VALUE(step_->window.reduction() == Reduction::kBatchMean || loss.targets == count,
                    "backward: micro-batch ", step_->done, " must have the ", count,
                    " targets that `begin_step` was told, but has ", loss.targets);
  return backward(loss.mean);
}

StepResult Engine::step() {
  TORCH_CHECK(step_, "step: no step is open; call `begin_step` first");
  TORCH_CHECK(step_->done == step_->window.counts().size(), "step: the window must be complete, but only ", step_->done,
              " of its ", step_->window.counts().size(), " micro-batches have been through `backward`");

  const double loss = all_reduce(*group_, step_->loss.clone()).item<double>() / group_->getSize();
  const StepResult result{.loss = loss, .count = step_->total_count};
  if (result.count > 0) {
    average_gradients(*group_, parameters_);
    optimizer_.step();
  }
  step_.reset();
  return result;
}

int64_t Engine::next_count(const char* op) const {
  TORCH_CHECK(step_, op, ": no step is open; call `begin_step` first");
  TORCH_CHECK(step_->done < step_->window.counts().size(), op, ": all ", step_->done,
              " micro-batches of the window have been through `backward`; call `step`");
  return step_->window.counts()[step_->done];
}

}  // namespace isoloss::engine
