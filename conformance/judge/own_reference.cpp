#include "isoloss/conformance/judge/own_reference.h"

#include <algorithm>
#include <cmath>

#include "isoloss/conformance/subject/interruption.h"
#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

using Status = Trace::Status;

Case unsplit(Case c, bool is_reversed = false) {
  for (Step& step : c.steps) {
    MicroBatch samples = samples_in_order(step);
    if (is_reversed) std::ranges::reverse(samples);
    step = {{samples}};
  }
  c.accumulation_steps = c.tensor = c.context = 1;
  return c;
}

Case plain_step(Case c, const MicroBatch& samples) {
  c.steps = {{{samples}}};
  c.accumulation_steps = c.tensor = c.context = 1;
  c.momentum = c.resume_after = 0;
  c.lr_decay = 1;
  c.max_grad_norm.reset();
  return c;
}

bool is_complete(const Trial& trial) {
  return trial.observed.status == Status::kCompleted && trial.observed.ranks.front().size() == trial.c.steps.size();
}

// A loss may have so small a gradient that the weights' rounding would hide any fault. This is the power of 2 by which
// the learning rate must grow for the longest step to stand out.
double needed_gain(const Trial& reference) {
  if (!is_complete(reference) || !reference.c.master_weights) return 1;
  double longest = 0;
  const Weights* before = &reference.initial;
  for (const StepTrace& step : reference.observed.ranks[0]) {
    longest = std::max(longest, distance(step.weights, *before));
    before = &step.weights;
  }
  const double roundings = longest / rounding_of(reference.c, reference.initial);
  return 0 < roundings && roundings < 100 ? std::exp2(std::min(12.0, std::ceil(std::log2(2000 / roundings)))) : 1;
}

// What goes wrong without a split is no fault of the split.
Trace without_reference(Trace observed) {
  if (observed.status == Status::kUnsupported || observed.status == Status::kError) return observed;
  const std::string what =
      observed.status == Status::kCompleted ? "it does not report each step once" : observed.message;
  return {.status = Status::kError,
          .message = "the subject cannot be its own reference, since with each step as one micro-batch " + what,
          .details = observed.details};
}

}  // namespace

Trial OwnReference::run(const Case& c, const Weights& initial, const RunOptions& options) {
  throw_if_interrupted();
  Weights given = initial;
  given.merge(model_.initial_weights(c));
  Trial trial{.c = c, .initial = initial, .observed = subject_.run(c, given, options)};
  settle_trace(trial, subject_.declaration());
  return trial;
}

// A step at the learning rate 0 shows them.
Weights OwnReference::initial_weights(const Case& c) {
  Weights usual = model_.initial_weights(c);
  if (adds_weights_.contains(c.objective) && !adds_weights_.at(c.objective)) return usual;
  Case idle = plain_step(c, samples_in_order(c.steps.back()));
  idle.lr = 0;
  const Trial trial = run(idle, {}, {timeout_});
  if (!is_complete(trial)) return usual;
  const Weights& held = trial.observed.ranks[0][0].weights;
  const auto name_of = [](const auto& entry) -> const std::string& { return entry.first; };
  adds_weights_[c.objective] = !std::ranges::equal(held, usual, {}, name_of, name_of);
  return adds_weights_[c.objective] ? held : usual;
}

Trial OwnReference::run_trial(const Case& drawn, const RunOptions& options) try {
  Case c = drawn;
  const Weights initial = initial_weights(c);
  Trial reference = run(unsplit(c), initial, {timeout_});
  c.lr *= needed_gain(reference);
  if (c.lr != drawn.lr) reference = run(unsplit(c), initial, {timeout_});
  // The same samples in the opposite order show how much rounding, or chance, matters.
  const Trial reversed = is_complete(reference) ? run(unsplit(c, true), initial, {timeout_}) : reference;
  if (!is_complete(reversed)) return {.c = c, .observed = without_reference(reversed.observed)};

  Trial trial = run(c, initial, options);
  if (trial.observed.status != Status::kCompleted) return trial;
  Weights before = initial;
  double lr = c.lr;
  double drift = 0;
  for (size_t step = 0; step < c.steps.size(); ++step) {
    const std::optional<Weights> held = step == 0 ? initial : weights_after(c, trial.observed, step - 1);
    if (!held || !(distance(*held, before) <= drift)) {
      trial.observed.message = "an earlier step's update was wrong, so the later steps have no reference";
      break;
    }
    const StepTrace& right = reference.observed.ranks[0][step];
    std::optional<Expected> want =
        expect_like(c, subject_.declaration(), step, before, right, reversed.observed.ranks[0][step]);
    if (!want) break;
    want->before = *held;
    want->lr = lr;
    want->exact.gradient = scaled(want->update, -1 / lr);
    drift += want->update_tolerance;
    before = right.weights;
    lr *= overflows(c, c.steps[step]) ? 1 : c.lr_decay;
    trial.expected.push_back(std::move(*want));
  }
  return trial;
} catch (const OracleError& error) {
  return {.c = drawn, .observed = {.status = Status::kError, .message = error.what()}};
}

Evaluation OwnReference::evaluate_alone(const Case& c, const Weights& weights, const MicroBatch& samples) {
  if (terms_of(c.objective).size() > 1) throw OracleError("the subject's own run does not tell its terms apart");
  Evaluation nothing{.gradient = scaled(weights, 0)};
  if (count_of(c, 0, samples) == 0) return nothing;
  const Trial trial = run(plain_step(c, samples), weights, {timeout_});
  if (!is_complete(trial)) throw OracleError("the subject cannot run one of the micro-batches alone");
  const StepTrace& step = trial.observed.ranks[0][0];
  const Evaluation alone{.loss = step.loss.value_or(NAN),
                         .gradient = scaled(plus(step.weights, weights, -1), -1 / c.lr)};
  return std::isfinite(norm(alone.gradient)) ? alone : nothing;
}

Evaluation OwnReference::evaluate(const Case& c, const Weights& weights, const Step& step, const PerMicroBatch& shares,
                                  Arithmetic /*arithmetic*/) {
  Evaluation sum{.loss_sums = {{}}, .gradient = scaled(weights, 0)};
  for (const MicroBatch* batch : micro_batches(step)) {
    const Evaluation alone = evaluate_alone(c, weights, *batch);
    const int count = count_of(c, 0, *batch);
    sum.gradient = plus(sum.gradient, alone.gradient, shares[0].at(sum.loss_sums[0].size()) * count);
    sum.loss_sums[0].push_back(alone.loss * count);
  }
  sum.loss = weighted_sum(shares, sum.loss_sums);
  return sum;
}

}  // namespace isoloss::conformance
