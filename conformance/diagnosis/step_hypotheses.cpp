#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/diagnosis/unsplit.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

bool shows_nan(const Trial& trial) {
  return !trial.observed.ranks.empty() && std::ranges::any_of(trial.observed.ranks.front(), [](const StepTrace& step) {
    return std::isnan(step.loss.value_or(0)) || !std::isfinite(norm(step.weights));
  });
}

bool empty_batch_nan(const FailedTrial& failed) {
  if (!has_empty_micro_batch(failed.c()) || !std::isnan(failed.judgement.error) || !shows_nan(failed.trial))
    return false;
  const Trial& filled = failed.run(failed.edited([](Case& c) {
    for_each_micro_batch(c, [](MicroBatch& batch) {
      Sample& sample = batch.front();
      const auto second = std::ranges::find(sample.attention_mask, 1) - sample.attention_mask.begin() + 1;
      if (targets(batch) == 0) sample.labels[second] = sample.input_ids[second];
    });
  }));
  return !filled.observed.ranks.empty() && !shows_nan(filled) &&
         shows_nan(failed.run(with_other_tokens(failed.c(), 1)));
}

bool lacks_last_step(const Trial& trial) {
  if (trial.observed.ranks.empty()) return false;
  const size_t last = trial.c.steps.size() - 1;
  return trial.observed.ranks[0].size() == last || (is_whole(trial) && norm(observed_update(trial, last)) == 0);
}

bool short_window_dropped(const FailedTrial& failed) {
  if (!has_short_window(failed.c()) || !lacks_last_step(failed.trial)) return false;
  const Trial& full = failed.run(failed.edited([](Case& c) {
    for (Window& window : c.steps.back()) window.resize(c.accumulation_steps, MicroBatch(window.front()));
  }));
  return is_whole(full) && !lacks_last_step(full) && lacks_last_step(failed.run(with_other_tokens(failed.c(), 1)));
}

// Where ranks differ after the first step, each has moved along the gradients of its own micro-batches alone.
bool kept_own_gradients(const Trial& trial, Oracle& oracle) {
  if (trial.expected.empty() ||
      std::ranges::any_of(trial.observed.ranks, [](const auto& rank) { return rank.empty(); }))
    return false;
  Weights differing = observed_update(trial, 0);
  const Weights last = observed_update(trial, 0, trial.c.replicas() - 1);
  std::erase_if(differing, [&](const auto& entry) { return entry.second == last.at(entry.first); });
  if (differing.empty()) return false;
  Case first_rank = trial.c;
  first_rank.steps.front().resize(1);
  const Products products =
      products_of(single_gradients(oracle, {.c = first_rank, .expected = trial.expected}, 0), differing);
  // A parameter may be too small to tell many micro-batches apart. Then this case contradicts nothing.
  std::vector<double> weights = products.best_weights().value_or(std::vector<double>{});
  std::ranges::replace_if(weights, [](double weight) { return std::isnan(weight); }, 0);
  return weights.empty() || products.distance_to(weights) <= update_tolerance(trial, 0, norm(differing));
}

bool replicas_diverge(const FailedTrial& failed) {
  if (failed.c().replicas() == 1 || !failed.completed() || failed.c().model.overflows || shows_nan(failed.trial))
    return false;
  if (failed.judgement.aspect != Aspect::kUpdate && failed.judgement.aspect != Aspect::kReplicas) return false;
  Oracle& oracle = failed.trials.runner().oracle();
  return judge_replicas(failed.trial).fails() && kept_own_gradients(failed.trial, oracle) &&
         kept_own_gradients(failed.run(with_other_tokens(failed.c(), 1)), oracle);
}

bool is_wrong_with_several_rows(const FailedTrial& failed) {
  const Aspect aspect = failed.judgement.aspect;
  return (aspect == Aspect::kLoss || aspect == Aspect::kUpdate) &&
         std::ranges::any_of(micro_batches(failed.c().steps[failed.judgement.step]),
                             [](const MicroBatch* batch) { return batch->size() > 1; });
}

bool samples_leak(const FailedTrial& failed) {
  return is_wrong_with_several_rows(failed) && leaks_between_rows(failed.trials);
}

bool batch_coupled(const FailedTrial& failed) {
  return failed.trials.runner().own_reference() == nullptr && is_wrong_with_several_rows(failed) &&
         couples_rows(failed.trials);
}

enum class Tail : uint8_t { kKept, kBatchDropped, kRoundDropped, kBatchesFilled, kRanksFilled };
enum class Pooling : uint8_t { kTargets, kBatches, kSamples };

// A loader fills a ragged tail with the first samples again.
double evaluation_loss(const Trial& trial, const std::vector<double>& sums, Tail tail, Pooling pooling) {
  const std::vector<Sample> samples = samples_in_order(trial.c.steps.front());
  const size_t size = samples.size();
  const size_t rows = trial.c.steps[0][0][0].size();
  const size_t ranks = trial.c.replicas();
  const size_t round = rows * ranks;
  const size_t end = std::array{size, size / rows * rows, size / round * round, (size + round - 1) / round * round,
                                (size + ranks - 1) / ranks * ranks}
                         .at(static_cast<size_t>(tail));
  double total = 0;
  double weights = 0;
  for (size_t begin = 0; begin < end; begin += rows) {
    double sum = 0;
    double count = 0;
    double real = 0;
    for (size_t i = begin; i < std::min(end, begin + rows); ++i) {
      sum += sums[i % size];
      count += terms_of(trial.c.objective).front().count(samples[i % size]);
      real += i < size ? 1 : 0;
    }
    const double weight = pooling == Pooling::kTargets ? count : pooling == Pooling::kBatches ? 1 : real;
    total += weight * sum / count;
    weights += weight;
  }
  return total / weights;
}

Case on_one_rank(const Case& c) {
  return as_evaluation(c, samples_in_order(c.steps[0]), static_cast<int>(c.steps[0][0][0].size()), 1);
}

bool eval_tail(const FailedTrial& failed) {
  if (!failed.c().evaluate || failed.judgement.aspect != Aspect::kLoss) return false;
  // Frameworks pool their ranks' batches in many ways. If one rank is enough for the failure, that need not be known.
  const bool needs_ranks = !failed.is_wrong_in(on_one_rank(failed.c()));
  for (const Tail tail :
       {Tail::kKept, Tail::kBatchDropped, Tail::kRoundDropped, Tail::kBatchesFilled, Tail::kRanksFilled}) {
    for (const Pooling pooling : {Pooling::kTargets, Pooling::kBatches, Pooling::kSamples}) {
      const auto predicted = [&](const Trial& given) {
        const Trial& trial = needs_ranks ? given : failed.run(on_one_rank(given.c));
        if (!is_whole(trial)) return false;
        const Step singly = as_evaluation(trial.c, samples_in_order(trial.c.steps[0]), 1, 1).steps[0];
        const Evaluation each = failed.trials.runner().oracle().evaluate(
            trial.c, trial.initial, singly, right_shares(trial.c, singly), Arithmetic::kExact);
        const double loss = evaluation_loss(trial, each.loss_sums[0], tail, pooling);
        return std::abs(trial.observed.ranks[0][0].loss.value_or(NAN) - loss) <= 2 * trial.expected[0].loss_tolerance;
      };
      if (failed.always(predicted)) return true;
    }
  }
  return false;
}

// With one whole batch on each rank, there is no tail to get wrong.
bool evaluation_adds_ranks(const FailedTrial& failed) {
  const Case& c = failed.c();
  if (!c.evaluate || c.replicas() == 1 || failed.judgement.aspect != Aspect::kLoss) return false;
  return std::ranges::all_of(std::array{0, 1}, [&](int variation) {
    const Case rows = unsplit_case(failed.trials.runner().declaration(), Rows(c.replicas(), kRow), variation);
    const Trial& trial = failed.run(as_evaluation(c, rows.steps[0][0][0], 1, c.replicas()));
    if (!is_whole(trial)) return false;
    const double loss = trial.observed.ranks[0][0].loss.value_or(NAN) / c.replicas();
    return std::abs(loss - trial.expected[0].exact.loss) <= 2 * trial.expected[0].loss_tolerance;
  });
}

bool output_altered(const FailedTrial& failed) {
  if (failed.judgement.aspect != Aspect::kOutputs) return false;
  const Trial& again = failed.run(with_other_tokens(failed.c(), 1));
  return is_whole(again) && failed.property.judge(again).fails();
}

bool unused_output(const FailedTrial& failed) {
  return !failed.completed() && failed.c().objective == kCausalLm &&
         failed.is_cured_by([](Case& c) { c.model.value_head = c.model.rare_parameter = false; });
}

// The first step is right, since both uses start from the same values.
bool tied_weights_apart(const FailedTrial& failed) {
  return failed.c().model.tied && failed.c().stages() == 1 && failed.completed() && failed.judgement.step > 0 &&
         failed.is_cured_by([](Case& c) { c.model.tied = false; });
}

}  // namespace

std::vector<Hypothesis> step_hypotheses() {
  return {{"empty-batch-nan", empty_batch_nan},    {"short-window-dropped", short_window_dropped},
          {"replicas-diverge", replicas_diverge},  {"samples-leak", samples_leak},
          {"batch-coupled", batch_coupled},        {"eval-tail", eval_tail},
          {"world-factor", evaluation_adds_ranks}, {"output-altered", output_altered},
          {"unused-output", unused_output},        {"tied-weights-apart", tied_weights_apart}};
}

}  // namespace isoloss::conformance
