#include "isoloss/subjects/engine_rank.h"

#include <torch/optim/sgd.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "isoloss/conformance/objectives/objectives.h"
#include "isoloss/engine/pipeline/pipeline.h"
#include "isoloss/subjects/case_loss.h"
#include "isoloss/subjects/stages.h"

namespace isoloss::subjects {
namespace {

using conformance::Case;
using conformance::StepTrace;

engine::EngineOptions options_of(const Case& c, const EngineRank& rank, const CaseModel& model) {
  engine::EngineOptions options{
      .group = rank.replicas,
      .max_grad_norm = c.max_grad_norm,
      .schedule = [decay = c.lr_decay](int64_t updates) { return std::pow(decay, updates); },
      .bucket_bytes = 16384,  // small enough that the case model fills more than one
      .axes = model.axes(),
  };
  if (c.scaler) {
    options.scaler = c.scaler->is_dynamic()
                         ? engine::GradScaler::dynamic(
                               {.initial_scale = c.scaler->initial, .growth_interval = c.scaler->growth_interval})
                         : engine::GradScaler::fixed(c.scaler->initial);
  }
  return options;
}

// All that a resumed run builds anew.
struct Run {
  Run(const Case& c, const conformance::Weights& initial, const EngineRank& rank)
      : model(c, initial, rank.device, rank.axes),
        optimizer(model.parameters(), torch::optim::SGDOptions(c.lr).momentum(c.momentum)),
        engine(optimizer, options_of(c, rank, model)) {}

  CaseModel model;
  torch::optim::SGD optimizer;
  engine::Engine engine;
};

void train(Run& run, const CaseLoss& objective, const std::vector<Batch>& batches, StepTrace& seen) {
  run.engine.begin_step(objective.window(batches));
  for (const Batch& batch : batches) {
    const engine::Losses losses = objective.losses(run.engine, run.model, batch, seen);
    seen.values["scale_loss"].push_back(run.engine.scale_loss(losses).item<double>());
    seen.values["backward"].push_back(run.engine.backward(losses).item<double>());
  }
  const engine::StepResult result = run.engine.step();
  seen.loss = result.loss;
  for (const auto& [name, mean] : result.terms) seen.values["term/" + name] = {mean.value};
  seen.values["scale"] = {run.engine.scaler().scale()};
}

void evaluate(Run& run, const CaseLoss& objective, const std::vector<Batch>& batches, StepTrace& seen) {
  const auto loss_of = [&](const Batch& batch) {
    return objective.losses(run.engine, run.model, batch, seen).at(engine::kOnlyTerm);
  };
  seen.loss = run.engine.evaluate(batches, loss_of).value;
}

// On a mesh, the labels are shifted here, while the sequences are still whole.
Batch sliced(const Case& c, Batch batch, const engine::GroupHandle& context) {
  if (c.tensor * c.context == 1) return batch;
  batch.at("labels") = engine::next_labels(batch.at("labels"));
  for (auto& [name, values] : batch) values = engine::slice_of(values, 1, context);
  return batch;
}

std::vector<Batch> batches_of(const Case& c, const conformance::Step& step, const EngineRank& rank) {
  std::vector<Batch> batches;
  for (const conformance::MicroBatch& samples : step.at(rank.replicas->getRank()))
    batches.push_back(sliced(c, collate(c, samples, rank.device), rank.axes.context));
  return batches;
}

std::vector<StepTrace> run_stage(const Case& c, const conformance::Weights& initial, const EngineRank& rank) {
  const int index = rank.stages->getRank();
  const CaseModel model(c, weights_of_stage(c, initial, index), rank.device, rank.axes);
  torch::optim::SGD optimizer(model.parameters(), c.lr);
  const CaseLoss objective{c, rank.compute_fp32_loss, rank.axes};
  std::vector<StepTrace> observed;

  engine::Stage stage = make_stage(c, model, index);
  stage.forward = [&observed, forward = stage.forward](const engine::Values& values) {
    observed.back().values["forwards"].push_back(1);
    return forward(values);
  };
  const auto losses = [&](const engine::Values& values) { return objective.losses({values.at("logits")}, values); };
  const bool is_gpipe = c.pipeline->schedule == conformance::Schedule::kGpipe;
  engine::Pipeline pipeline(optimizer, stage, {{"logits", "labels"}, losses},
                            {.stages = rank.stages,
                             .replicas = rank.replicas,
                             .order = is_gpipe ? engine::PipelineSchedule::kGPipe : engine::PipelineSchedule::kOneFOneB,
                             .max_grad_norm = c.max_grad_norm,
                             .axes = model.axes()});
  for (const conformance::Step& step : c.steps) {
    std::vector<engine::Values> inputs;
    for (const Batch& batch : batches_of(c, step, rank)) inputs.push_back(supplied(c, batch, index));
    // Only a rank that has the labels can count targets.
    const auto window = inputs.front().contains("labels") ? std::optional(objective.window(inputs)) : std::nullopt;
    if (inputs.front().empty()) inputs.clear();
    StepTrace& seen = observed.emplace_back();
    seen.loss = pipeline.step(inputs, window).loss;
    seen.weights = model.named(pipeline.master_weights());
  }
  return observed;
}

}  // namespace

std::vector<StepTrace> run_engine_rank(const Case& c, const conformance::Weights& initial, const EngineRank& rank) {
  if (c.pipeline) return run_stage(c, initial, rank);
  const CaseLoss objective{c, rank.compute_fp32_loss, rank.axes};
  auto run = std::make_unique<Run>(c, initial, rank);
  std::vector<StepTrace> observed;
  std::vector<Batch> batches;
  for (const conformance::Step& step : c.steps) {
    if (observed.size() % std::max(1, c.updates_per_rollout) == 0) {
      batches = batches_of(c, step, rank);
      objective.add_first_pass(run->engine, run->model, batches);
    }
    StepTrace& seen = observed.emplace_back();
    (c.evaluate ? evaluate : train)(*run, objective, batches, seen);
    seen.weights = run->model.named(run->engine.master_weights());

    if (std::ssize(observed) == c.resume_after) {
      run->engine.save(rank.folder / "checkpoint");
      run = std::make_unique<Run>(c, initial, rank);
      run->engine.load(rank.folder / "checkpoint");
    }
  }
  return observed;
}

}  // namespace isoloss::subjects
