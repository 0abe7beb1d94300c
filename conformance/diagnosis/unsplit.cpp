#include "isoloss/conformance/diagnosis/unsplit.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/generate/generators.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

// Four roundings in bf16.
constexpr double kMostNoise = 0x1p-6;

Sample sample_of(std::string_view row, int vocab_size, std::mt19937& random) {
  Sample sample;
  for (const char letter : row) {
    const int token = letter == '.' ? kPadToken : 1 + static_cast<int>(random() % (vocab_size - 2));
    sample.input_ids.push_back(token);
    sample.labels.push_back(letter == 't' ? token : kNoTarget);
    sample.attention_mask.push_back(letter != '.');
  }
  return sample;
}

// To the 11 bits of fp16, which also hold the 8 of bf16.
double rounded_to_16_bits(double value) {
  const double unit = value == 0 ? 1 : std::ldexp(1.0, std::ilogb(value) - 10);
  return std::round(value / unit) * unit;
}

double loss_error(const Trial& trial) { return reported_loss(trial) - trial.expected[0].exact.loss; }

bool is_near_right_loss(const Trial& trial) {
  return std::abs(loss_error(trial)) <= kMostNoise * std::max(1.0, std::abs(trial.expected[0].exact.loss));
}

bool has_right_direction(const Trial& trial) { return factor_of(trial, 0, trial.expected[0].update).has_value(); }

// Whether the subject trains as if it had been given the edited micro-batch, whatever it then divides by.
bool trains_on(TrialCache& trials, const Rows& rows, const std::function<void(MicroBatch&)>& edit) {
  for (const int variation : {0, 1}) {
    const Trial* trial = run_unsplit(trials, rows, variation);
    if (trial == nullptr || has_right_direction(*trial)) return false;
    Step edited = trial->c.steps.front();
    edit(edited[0][0]);
    const Evaluation instead = evaluate_instead(trials, *trial, 0, edited);
    const bool has_its_loss = std::abs(reported_loss(*trial) - instead.loss) <= 4 * trial->expected[0].loss_tolerance;
    // A match of the loss or of the update is enough, since a wrong divisor or another optimizer may spoil the other.
    if (!factor_of(*trial, 0, instead.gradient) && !(has_its_loss && judge_loss(*trial).fails())) return false;
  }
  return true;
}

}  // namespace

Case unsplit_case(const Declaration& declaration, const Rows& rows, int variation, int steps) {
  Case c = generate([&] { return draw_case(declaration, {}); }, 0, "unsplit", 0);
  c.model.tied = false;
  c.model.seed = variation;
  c.steps.assign(steps, Step(1, Window(1)));
  std::mt19937 random(variation);
  for (Step& step : c.steps) {
    for (const std::string_view row : rows) step[0][0].push_back(sample_of(row, c.model.vocab_size, random));
  }
  return c;
}

const Trial* run_unsplit(TrialCache& trials, const Rows& rows, int variation, int steps) {
  const Trial& trial = trials.run(unsplit_case(trials.runner().declaration(), rows, variation, steps));
  if (trial.expected.empty() || std::ssize(trial.observed.ranks[0]) != steps) return nullptr;
  const auto is_finite = [](const StepTrace& step) {
    return std::isfinite(step.loss.value_or(NAN)) && std::isfinite(norm(step.weights));
  };
  return std::ranges::all_of(trial.observed.ranks[0], is_finite) ? &trial : nullptr;
}

double reported_loss(const Trial& trial, size_t step) { return trial.observed.ranks[0][step].loss.value_or(NAN); }

std::optional<double> factor_of(const Trial& trial, size_t step, const Weights& direction) {
  const auto factors = factors_of(trial, step, {direction});
  return factors ? std::optional(factors->front()) : std::nullopt;
}

std::optional<std::vector<double>> factors_of(const Trial& trial, size_t step, const std::vector<Weights>& directions) {
  Weights rest = observed_update(trial, step);
  const double tolerance = update_tolerance(trial, step, norm(rest));
  std::optional<std::vector<double>> factors = products_of(directions, rest).best_weights();
  if (!factors) return std::nullopt;
  for (size_t i = 0; i < directions.size(); ++i) rest = plus(rest, directions[i], -(*factors)[i]);
  return norm(rest) <= tolerance ? factors : std::nullopt;
}

Evaluation evaluate_instead(TrialCache& trials, const Trial& trial, size_t step, const Step& samples) {
  return trials.runner().oracle().evaluate(trial.c, trial.expected[step].before, samples,
                                           right_shares(trial.c, samples), Arithmetic::kExact);
}

bool has_proportional_loss(TrialCache& trials, const Rows& rows) {
  const Trial* first = run_unsplit(trials, rows);
  if (first == nullptr || !judge_loss(*first).fails()) return true;
  const double ratio = reported_loss(*first) / first->expected[0].exact.loss;
  for (int variation = 1; variation <= 4; ++variation) {
    const Trial* trial = run_unsplit(trials, rows, variation);
    if (trial == nullptr) continue;
    const Expected& want = trial->expected[0];
    const double growth =
        std::max(1.0, std::abs(ratio)) * (1 + std::abs(want.exact.loss / first->expected[0].exact.loss));
    if (!(std::abs(reported_loss(*trial) - (ratio * want.exact.loss)) <= growth * want.loss_tolerance / 2))
      return false;
  }
  return true;
}

bool misaligns_labels(TrialCache& trials) {
  const auto moves_labels = [&](int places) {
    return trains_on(trials, {kRow}, [&](MicroBatch& batch) {
      std::vector<int>& labels = batch.front().labels;
      std::rotate(labels.begin(), places > 0 ? labels.end() - places : labels.begin() - places, labels.end());
    });
  };
  // Not shifted at all, or twice.
  return moves_labels(1) || moves_labels(-1);
}

bool leaks_between_rows(TrialCache& trials) {
  return trains_on(trials, {kRow, kSparseRow}, [](MicroBatch& batch) {
    for (const auto field : {&Sample::input_ids, &Sample::labels, &Sample::attention_mask})
      std::ranges::copy(batch.back().*field, std::back_inserter(batch.front().*field));
    batch.pop_back();
  });
}

// Two rows are right as two micro-batches. In one, no weighting of their gradients gives the update.
bool couples_rows(TrialCache& trials) {
  const Trial* together = run_unsplit(trials, {kRow, kSparseRow});
  if (together == nullptr || has_right_direction(*together) || leaks_between_rows(trials)) return false;
  Case apart = together->c;
  const MicroBatch rows = apart.steps[0][0][0];
  apart.steps[0][0] = {{rows.front()}, {rows.back()}};
  apart.accumulation_steps = 2;
  const Trial& trial = trials.run(apart);
  if (!is_whole(trial)) return false;
  const std::vector<Weights> gradients = single_gradients(trials.runner().oracle(), trial, 0);
  return factors_of(trial, 0, gradients) && !factors_of(*together, 0, gradients);
}

// With one target, no division hides the rounding.
bool rounds_loss_to_16_bits(TrialCache& trials) {
  bool is_wrong = false;
  for (int variation = 0; variation < 3; ++variation) {
    const Trial* trial = run_unsplit(trials, {kOneTarget}, variation);
    if (trial == nullptr || !is_near_right_loss(*trial)) return false;
    if (reported_loss(*trial) != rounded_to_16_bits(reported_loss(*trial))) return false;
    is_wrong = is_wrong || judge_loss(*trial).fails();
  }
  return is_wrong;
}

bool rounds_gradient_to_16_bits(TrialCache& trials) {
  const Trial* trial = run_unsplit(trials, {kOneTarget});
  if (trial == nullptr || trial->c.dtype != Dtype::kFp32 || judge_loss(*trial).fails()) return false;
  const Weights update = observed_update(*trial, 0);
  Weights rounded = update;
  // The learning rate is a power of two.
  for (auto& [name, values] : rounded) std::ranges::transform(values, values.begin(), rounded_to_16_bits);
  const double error = distance(update, trial->expected[0].update);
  const double of_weights = rounding_of(trial->c, trial->initial);
  return distance(update, rounded) <= of_weights && error > 4 * of_weights && error <= kMostNoise * norm(update);
}

bool has_noisy_loss(TrialCache& trials) {
  bool is_above = false;
  bool is_below = false;
  for (int variation = 0; variation < 12 && !(is_above && is_below); ++variation) {
    const Trial* trial = run_unsplit(trials, {kOneTarget}, variation);
    if (trial == nullptr) continue;
    if (!is_near_right_loss(*trial)) return false;
    if (judge_loss(*trial).fails()) (loss_error(*trial) > 0 ? is_above : is_below) = true;
  }
  return is_above && is_below;
}

}  // namespace isoloss::conformance
