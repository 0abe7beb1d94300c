#include <algorithm>
#include <cmath>

#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

bool has_stages(const FailedTrial& failed) { return failed.c().stages() > 1; }

// The two copies' updates differ, and add up to the right one.
bool tied_gradient(const FailedTrial& failed) {
  return has_stages(failed) && failed.c().model.tied && failed.always([](const Trial& trial) {
    const std::string name = "model.embed_tokens.weight";
    if (trial.expected.empty() || trial.observed.ranks.front().empty() || trial.observed.ranks.back().empty())
      return false;
    const Weights first{{name, observed_update(trial, 0).at(name)}};
    const Weights both = plus(first, observed_update(trial, 0, trial.observed.ranks.size() - 1));
    return distance(both, trial.expected[0].update) <= update_tolerance(trial, 0, norm(trial.expected[0].update));
  });
}

void remove_left_padding(Case& c) {
  for_each_micro_batch(c, [](MicroBatch& batch) {
    for (Sample& sample : batch) {
      const auto padding = std::ranges::find(sample.attention_mask, 1) - sample.attention_mask.begin();
      for (std::vector<int>* field : {&sample.input_ids, &sample.labels, &sample.attention_mask}) {
        field->erase(field->begin(), field->begin() + padding);
      }
    }
  });
}

// A missing input either breaks a stage, or is a mask that matters only while there is left padding.
bool input_not_routed(const FailedTrial& failed) {
  if (!has_stages(failed)) return false;
  if (!failed.completed()) {
    return failed.is_cured_by([](Case& c) { c.pipeline->labels_at = c.pipeline->mask_at = Supply::kUsual; });
  }
  return failed.is_cured_by(remove_left_padding) && failed.is_cured_by([](Case& c) { c.pipeline->cuts.clear(); });
}

// `source` gives the micro-batch whose labels micro-batch i of n gets.
bool loss_has_labels_of(const Trial& trial, Oracle& oracle, size_t (*source)(size_t i, size_t n)) {
  if (trial.expected.empty() || trial.observed.ranks[0].empty() || !has_uniform_rows(trial.c)) return false;
  Step step = trial.c.steps.front();
  const int width = std::ranges::max(samples_in_order(step), {}, &Sample::length).length();
  for (Window& window : step) {
    for (MicroBatch& batch : window) std::ranges::for_each(batch, [&](Sample& sample) { sample.resize(width); });
    const Window original = window;
    for (size_t i = 0; i < window.size() && trial.c.stages() > 1; ++i) {
      for (size_t row = 0; row < window[i].size(); ++row)
        window[i][row].labels = original[source(i, window.size())][row].labels;
    }
  }
  const double loss =
      oracle.evaluate(trial.c, trial.initial, step, right_shares(trial.c, step), Arithmetic::kExact).loss;
  return std::abs(trial.observed.ranks[0][0].loss.value_or(NAN) - loss) <= 4 * trial.expected[0].loss_tolerance;
}

bool labels_mispaired(const FailedTrial& failed) {
  if (!has_stages(failed) || !failed.completed()) return false;
  Oracle& oracle = failed.trials.runner().oracle();
  if (loss_has_labels_of(failed.trial, oracle, [](size_t i, size_t) { return i; })) return false;
  const std::vector<size_t (*)(size_t, size_t)> sources{
      [](size_t i, size_t n) { return (i + 1) % n; }, [](size_t i, size_t n) { return (i + n - 1) % n; },
      [](size_t i, size_t n) { return n - 1 - i; }, [](size_t, size_t n) { return n - 1; },
      [](size_t, size_t) { return size_t{0}; }};
  return std::ranges::any_of(sources, [&](auto source) {
    return failed.always([&](const Trial& trial) { return loss_has_labels_of(trial, oracle, source); });
  });
}

void unname(Case& c) { c.pipeline->class_name.reset(); }

bool name_dependent(const FailedTrial& failed) { return failed.c().pipeline && failed.is_cured_by(unname); }

// The failure needs the second value at the boundary. It needs neither a class name nor a second micro-batch.
bool boundary_assumption(const FailedTrial& failed) {
  if (!has_stages(failed) || !failed.is_cured_by([](Case& c) { c.pipeline->cargo.reset(); })) return false;
  return failed.is_wrong_in(failed.edited([](Case& c) {
    unname(c);
    c.pipeline->schedule = Schedule::kGpipe;
    c.steps.assign(1, Step(1, Window(1, MicroBatch(c.steps[0][0][0]))));
    c.accumulation_steps = 1;
  }));
}

// Padding all micro-batches to one shape changes no count.
bool shape_cached(const FailedTrial& failed) {
  return has_stages(failed) && !failed.c().uniform_shapes && failed.is_cured_by([](Case& c) {
    size_t rows = 0;
    for_each_micro_batch(c, [&](MicroBatch& batch) { rows = std::max(rows, batch.size()); });
    for_each_micro_batch(c, [&](MicroBatch& batch) { batch.resize(rows, {{1, 1}, {kNoTarget, kNoTarget}, {1, 1}}); });
    c.uniform_shapes = true;
  });
}

bool skip_not_routed(const FailedTrial& failed) {
  return failed.c().stages() > 2 && failed.is_cured_by([](Case& c) { c.model.skip = false; }) &&
         failed.is_cured_by([](Case& c) { c.pipeline->cuts.resize(1); });
}

// Each boundary divides the gradient that crosses it, or each stage that of the whole model.
bool scaled_per_stage(const FailedTrial& failed) {
  if (!has_stages(failed) || failed.judgement.aspect != Aspect::kUpdate) return false;
  const auto holds = [&](bool at_boundaries) {
    return failed.always([&](const Trial& trial) {
      return updates_are(trial, [&](size_t step) {
        Weights update = trial.expected[step].update;
        for (auto& [name, values] : update) {
          const int repeats = trial.c.stages() - 1 - (at_boundaries ? stage_of(trial.c, name) : 0);
          for (double& value : values) value /= std::pow(trial.c.accumulation_steps, repeats);
        }
        return update;
      });
    });
  };
  return (holds(true) || holds(false)) && failed.is_cured_by([](Case& c) { c.pipeline->cuts.clear(); });
}

}  // namespace

std::vector<Hypothesis> pipeline_hypotheses() {
  return {{"tied-gradient", tied_gradient},
          {"input-not-routed", input_not_routed},
          {"labels-mispaired", labels_mispaired},
          {"name-dependent", name_dependent},
          {"boundary-assumption", boundary_assumption},
          {"shape-cached", shape_cached},
          {"skip-not-routed", skip_not_routed},
          {"scaled-per-stage", scaled_per_stage}};
}

}  // namespace isoloss::conformance
