#include "isoloss/engine/pipeline/pipeline.h"

#include <ATen/ops/full.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>
#include <utility>

#include "isoloss/engine/checkpoint.h"
#include "isoloss/engine/comm/product_group.h"
#include "isoloss/engine/pipeline/executor.h"
#include "isoloss/engine/pipeline/grid.h"
#include "isoloss/engine/pipeline/plan.h"
#include "isoloss/engine/pipeline/ties.h"
#include "isoloss/engine/replicas.h"

namespace isoloss::engine {
namespace {

using pipeline::Grid;

Grid grid_of(const torch::optim::Optimizer& optimizer, const PipelineOptions& options, const std::string& stage_name) {
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  const at::Device device = options.device.value_or(parameters.empty() ? at::Device(at::kCPU) : parameters[0].device());
  return {options.stages, product_group(options.replicas, options.axes.context), options.axes.tensor, device,
          stage_name};
}

Stage own_stage(const std::vector<Stage>& stages, Grid grid) {
  grid.together("Pipeline", [&] {
    const int ranks = grid.stages().getSize();
    TORCH_CHECK_VALUE(std::ssize(stages) <= ranks, "each stage must have a rank, but there are ", stages.size(),
                      " stages for ", ranks, " ranks, and stage ", ranks, " ('", stages[ranks].name, "') has none");
    TORCH_CHECK_VALUE(std::ssize(stages) == ranks, "each rank must have a stage, but there are ", stages.size(),
                      " stages for ", ranks, " ranks");
  });
  return stages[grid.stage()];
}

void check_same_options(Grid& grid, const PipelineOptions& options) {
  const std::string settings =
      c10::str(options.order == PipelineSchedule::kGPipe ? "GPipe, " : "1F1B, ",
               options.scaler.is_dynamic() ? "dynamic" : "fixed", " scale ", options.scaler.scale(), ", max_grad_norm ",
               options.max_grad_norm.value_or(INFINITY), ", bucket_bytes ", options.bucket_bytes, ", ",
               grid.replicas().getSize(), " replicas, unbatched {", c10::Join(", ", options.unbatched), "}");
  const std::string place = c10::str(grid.stage(), " of ", grid.stages().getSize());
  const bool across_stages = same_on_all_ranks(grid.stages(), settings, grid.device());
  const bool across_replicas = same_on_all_ranks(grid.replicas(), settings, grid.device());
  const bool across_peers = !options.axes.tensor || same_on_all_ranks(*options.axes.tensor, settings, grid.device());
  const bool same_place = same_on_all_ranks(grid.replicas(), place, grid.device());
  grid.together("Pipeline", [&] {
    TORCH_CHECK_VALUE(options.bucket_bytes > 0, "bucket_bytes must be positive, but is ", options.bucket_bytes);
    TORCH_CHECK_VALUE(across_stages && across_replicas && across_peers,
                      "all ranks must give the same options, but they differ; ", grid.label(), " has ", settings);
    TORCH_CHECK_VALUE(same_place, "the ranks of `replicas` must run the same stage, but not all run stage ", place);
  });
}

bool has_threads_as_peers(const Axes& axes) {
  return std::ranges::any_of(std::array{axes.tensor, axes.context}, [](const GroupHandle& group) {
    return group && group->getSize() > 1 && group->getBackendName() == "in-process";
  });
}

// The last stage's, on every stage.
StepLoss from_last_stage(const Grid& grid, const StepLoss& total) {
  std::vector<std::tuple<std::string, double, int64_t>> terms;
  for (const auto& [name, mean] : total.terms) terms.emplace_back(name, mean.value, mean.count);
  StepLoss shared;
  std::tie(shared.loss, shared.count, terms) = grid.gather(std::tuple(total.loss, total.count, terms)).back();
  for (const auto& [name, value, count] : terms) shared.terms[name] = {value, count};
  return shared;
}

}  // namespace

struct Pipeline::State {
  void backward_from_loss(Shares& shares, const Values& values) const;
  double finish_gradients();

  Grid grid;
  Stage stage;
  Objective objective;
  PipelineOptions options;
  std::unique_ptr<Updater> updater;
  std::optional<TensorPeers> peers;
  pipeline::Wiring wiring;
  std::vector<pipeline::Tie> ties;
  int64_t peak_live = 0;
};

void Pipeline::State::backward_from_loss(Shares& shares, const Values& values) const {
  Values arguments;
  for (const std::string& name : objective.reads) {
    // Autograd forbids working in place on a leaf, as a value from another stage is.
    const at::Tensor& value = values.at(name);
    arguments[name] = value.is_leaf() ? value.clone() : value;
  }
  const Losses losses = objective.losses(arguments);
  shares.backward("loss", losses, updater->scaler().scale());
  shares.advance(losses);
}

// Leaves the unscaled gradient of the whole step on the masters, and returns its norm over all stages.
double Pipeline::State::finish_gradients() {
  std::vector<at::Tensor> owned = updater->weights().masters();
  // Stages round their averages differently, so tied copies stay equal only if they are added up afterwards.
  average_gradients(grid.replicas(), owned, options.bucket_bytes);
  peers->complete_gradients();
  add_tied_gradients(grid, ties);

  grid.together("step", [&] {
    for (const pipeline::Tie& tie : ties) {
      if (tie.holders[0] == grid.stage()) continue;
      std::erase_if(owned, [&](const at::Tensor& master) { return master.is_same(tie.master); });
      unscale_gradients({tie.master}, updater->scaler().scale());
    }
  });
  double squares = 0;
  grid.together("step", [&] { squares = peers->unscale(owned, updater->scaler().scale()); });
  const at::Tensor sum =
      all_reduce(grid.stages(), at::full({1}, squares, at::device(grid.device()).dtype(at::kDouble)));
  return std::sqrt(max_over_ranks(grid.replicas(), sum.item<double>(), grid.device()));
}

Pipeline::Pipeline(torch::optim::Optimizer& optimizer, Stage stage, Objective objective, PipelineOptions options)
    : state_(new State{grid_of(optimizer, options, stage.name), std::move(stage), std::move(objective),
                       std::move(options)}) {
  State& s = *state_;
  Grid& grid = s.grid;
  check_same_options(grid, s.options);
  std::vector<pipeline::Declaration> declarations = grid.gather(pipeline::Declaration{
      grid.label(), s.stage.reads, s.stage.writes, grid.is_last() ? s.objective.reads : pipeline::Names{}});
  grid.together("Pipeline", [&] {
    s.wiring = pipeline::wire(std::move(declarations));
    TORCH_CHECK_VALUE(s.stage.forward, "a stage must have a `forward`, but ", grid.label(), " has none");
    TORCH_CHECK_VALUE(!grid.is_last() || s.objective.losses, "the last stage must have a loss function, but ",
                      grid.label(), " has none");
    TORCH_CHECK_VALUE(!s.stage.checkpoint || !has_threads_as_peers(s.options.axes), grid.label(),
                      " cannot recompute while its tensor or context ranks are threads, which share the random "
                      "generators; give them processes, or switch `checkpoint` off");
    s.updater = std::make_unique<Updater>(optimizer, s.options.scaler, s.options.max_grad_norm, s.options.schedule);
  });

  const MasterWeights& weights = s.updater->weights();
  s.ties = find_ties(grid, s.stage.tied, weights);
  grid.attempt(grid.label(), [&] {
    copy_from_rank_0(grid.replicas(), model_state(weights, s.stage.buffers), s.options.bucket_bytes);
  });
  copy_from_owners(grid, s.ties);
  grid.together("Pipeline", [&] { weights.copy_to_parameters(); });
  grid.together("Pipeline", [&] { s.peers.emplace(s.options.axes, weights, grid.device(), s.options.bucket_bytes); });
}

Pipeline::Pipeline(torch::optim::Optimizer& optimizer, const std::vector<Stage>& stages, Objective objective,
                   const PipelineOptions& options)
    : Pipeline(optimizer, own_stage(stages, grid_of(optimizer, options, "")), std::move(objective), options) {}

Pipeline::~Pipeline() = default;

StepResult Pipeline::step(const std::vector<Values>& micro_batches, const std::optional<Window>& window) {
  const c10::AutoGradMode with_grad(true);
  State& s = *state_;
  Grid& grid = s.grid;
  Updater& updater = *s.updater;

  pipeline::Supply supply;
  double lr_factor = 1;
  grid.attempt(grid.label(), [&] {
    TORCH_CHECK(std::ranges::equal(parameters_of(updater.optimizer()), master_weights(), &at::Tensor::is_same),
                "the optimizer must keep its parameters, but they have changed; make a new pipeline for it");
    lr_factor = updater.lr_factor();
    supply = pipeline::supply_of(micro_batches, window);
  });
  grid.raise_together("step");
  const std::vector<pipeline::Supply> supplies = grid.gather(supply);
  std::optional<pipeline::Plan> plan;
  grid.together("step", [&] { plan = plan_step(s.wiring, supplies, s.options.unbatched); });
  grid.together("step", [&] { s.peers->check_same(plan->window); });

  std::optional<Shares> shares;
  pipeline::StageWork work{.stage = s.stage, .after_backward = [&] { updater.weights().collect_gradients(); }};
  grid.together("step", [&] {
    if (!grid.is_last()) return;
    shares.emplace(grid.replicas(), s.options.axes.context, plan->window, grid.device());
    work.backward_from_loss = [&](const Values& values) { s.backward_from_loss(*shares, values); };
  });

  updater.weights().clear_gradients();
  const pipeline::Timetable timetable =
      pipeline::timetable_of(s.options.order, grid.stages().getSize(), static_cast<int>(plan->window.length()));
  s.peak_live = execute(grid, timetable, s.wiring.values, work, deliver_inputs(grid, s.wiring, *plan, micro_batches));
  grid.raise_together("step");

  StepResult result{from_last_stage(grid, shares ? shares->total("step", grid.replicas()) : StepLoss{})};
  result.skipped = result.count == 0;
  if (result.skipped) return result;
  result.grad_norm = s.finish_gradients();
  grid.together("step", [&] { result.skipped = !updater.update(result.grad_norm, lr_factor); });
  return result;
}

int64_t Pipeline::peak_live_micro_batches() const { return state_->peak_live; }

const std::vector<at::Tensor>& Pipeline::master_weights() const { return state_->updater->weights().masters(); }

const GradScaler& Pipeline::scaler() const { return state_->updater->scaler(); }

int64_t Pipeline::updates() const { return state_->updater->updates(); }

}  // namespace isoloss::engine
