#include "isoloss/engine/engine.h"

#include <algorithm>
#include <cmath>

#include "isoloss/engine/checkpoint.h"
#include "isoloss/engine/comm/product_group.h"
#include "isoloss/engine/replicas.h"

namespace isoloss::engine {

Engine::Engine(torch::optim::Optimizer& optimizer, EngineOptions options)
    : group_(product_group(std::move(options.group), options.axes.context)),
      axes_(std::move(options.axes)),
      bucket_bytes_(options.bucket_bytes),
      buffers_(std::move(options.buffers)),
      updater_(optimizer, options.scaler, options.max_grad_norm, std::move(options.schedule)) {
  TORCH_CHECK_VALUE(!master_weights().empty(), "Engine: the optimizer must have a parameter, but has none");
  TORCH_CHECK_VALUE(bucket_bytes_ > 0, "Engine: bucket_bytes must be positive, but is ", bucket_bytes_);
  // Ranks with different fp16 factors would add up gradients in different units.
  const std::string settings =
      c10::str(scaler().is_dynamic() ? "dynamic" : "fixed", " scale ", scaler().scale(), ", max_grad_norm ",
               options.max_grad_norm.value_or(INFINITY), ", bucket_bytes ", bucket_bytes_);
  TORCH_CHECK_VALUE(same_on_all_ranks(*product_group(group_, axes_.tensor), settings, device()),
                    "Engine: all ranks must give the same options, but they differ; rank ", group_->getRank(), " has ",
                    settings);
  copy_from_rank_0(*group_, model_state(updater_.weights(), buffers_), bucket_bytes_);
  updater_.weights().adopt_changes();
  peers_.emplace(axes_, updater_.weights(), device(), bucket_bytes_);
}

void Engine::begin_step(Window window) {
  check_between_steps("begin_step");
  const std::vector<at::Tensor> held = parameters_of(updater_.optimizer());
  TORCH_CHECK(std::ranges::equal(held, master_weights(), &at::Tensor::is_same),
              "begin_step: the optimizer must keep its ", master_weights().size(), " parameters, but now has ",
              held.size(), " that differ; make a new engine for it");
  peers_->check_same(window);
  shares_.emplace(*group_, axes_.context, std::move(window), device());
  updater_.weights().clear_gradients();
}

at::Tensor Engine::scale_loss(const Losses& losses) const { return open_step("scale_loss").next("scale_loss", losses); }

at::Tensor Engine::scale_loss(const Loss& loss) const {
  return scale_loss(open_step("scale_loss").named("scale_loss", loss));
}

at::Tensor Engine::scale_loss(const at::Tensor& mean) const {
  return scale_loss(open_step("scale_loss").named("scale_loss", mean));
}

at::Tensor Engine::backward(const Losses& losses) {
  const c10::AutoGradMode with_grad(true);
  const at::Tensor share = open_step("backward").backward("backward", losses, scaler().scale());
  updater_.weights().collect_gradients();
  shares_->advance(losses);
  return share;
}

at::Tensor Engine::backward(const Loss& loss) { return backward(open_step("backward").named("backward", loss)); }

at::Tensor Engine::backward(const at::Tensor& mean) { return backward(open_step("backward").named("backward", mean)); }

StepResult Engine::step() {
  const double lr_factor = updater_.lr_factor();
  StepResult result{open_step("step").total("step", *group_)};
  shares_.reset();
  result.skipped = result.count == 0;
  if (result.skipped) return result;

  average_gradients(*group_, master_weights(), bucket_bytes_);
  peers_->complete_gradients();
  const double squares = peers_->unscale(master_weights(), scaler().scale());
  // Ranks hold equal gradients, but may round their sum differently. One value for all keeps the replicas equal.
  result.grad_norm = std::sqrt(max_over_ranks(*group_, squares, device()));
  result.skipped = !updater_.update(result.grad_norm, lr_factor);
  return result;
}

at::Tensor Engine::sum_over_ranks(const at::Tensor& tensor) const {
  return all_reduce(
      *group_, tensor.detach().to(device(), tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true).contiguous());
}

void Engine::save(const std::filesystem::path& path) const {
  check_between_steps("save");
  save_checkpoint(group_, peers_->group(), path, updater_, buffers_);
}

void Engine::load(const std::filesystem::path& path) {
  check_between_steps("load");
  load_checkpoint(group_, peers_->group(), path, updater_, buffers_);
}

const Shares& Engine::open_step(const char* op) const {
  TORCH_CHECK(shares_, op, ": no step is open; call `begin_step` first");
  return *shares_;
}

void Engine::check_between_steps(const char* op) const {
  TORCH_CHECK(!shares_, op, ": the previous step must end with `step`, but is still open after ", shares_->done(),
              " of ", shares_->length(), " micro-batches");
}

}  // namespace isoloss::engine
