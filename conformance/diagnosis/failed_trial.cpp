#include "isoloss/conformance/diagnosis/failed_trial.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/judge/own_reference.h"
#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

using Outcome = Judgement::Outcome;

Outcome outcome_in(const FailedTrial& failed, const Case& other) {
  if (!admits(failed.trials.runner().declaration(), other)) return Outcome::kInconclusive;
  const Trial& trial = failed.run(other);
  switch (trial.observed.status) {
    case Trace::Status::kCompleted:
      // The subject may have a second fault, so only what went wrong in the counterexample is looked at.
      if (!failed.completed()) return Outcome::kHolds;
      return (failed.judgement.aspect == Aspect::kLoss ? judge_loss(trial) : judge_update(trial)).outcome;
    case Trace::Status::kFailed:
    case Trace::Status::kHung:
      return Outcome::kFails;
    default:
      return Outcome::kInconclusive;
  }
}

// An objective of the subject's own may count anything. What it counts shows in the weights with which the
// micro-batches' gradients add up to the unsplit one. Gives those gradients, each times its count.
std::vector<Weights> measure_parts(OwnReference& own, const Trial& trial, size_t step, Parts& parts) {
  constexpr size_t kMostRuns = 64;
  const Expected& want = trial.expected[step];
  if (parts.counts.size() > kMostRuns) throw OracleError("the case has too many micro-batches to run each alone");
  std::vector<Weights> gradients;
  for (const MicroBatch* batch : micro_batches(trial.c.steps[step])) {
    Evaluation alone = own.evaluate_alone(trial.c, want.before, *batch);
    parts.loss_sums[gradients.size()] = alone.loss;
    gradients.push_back(std::move(alone.gradient));
  }
  const Products products = products_of(gradients, want.exact.gradient);
  if (std::optional<std::vector<double>> shares = products.best_weights()) {
    std::ranges::replace_if(*shares, [](double share) { return std::isnan(share); }, 0.0);
    parts.add_up = products.distance_to(*shares) <= 4 * want.gradient_tolerance * norm(want.exact.gradient);
    parts.is_mean = std::abs(std::reduce(shares->begin(), shares->end()) - 1) <= 1e-3;
    const double total =
        std::reduce(parts.counts.begin(), parts.counts.end()) / std::reduce(shares->begin(), shares->end());
    for (double& share : *shares) share *= total;
    // Whole counts are exact, where measured ones are not.
    const auto is_near = [](double measured, double count) { return std::abs(measured - count) <= 1e-3 * count; };
    parts.has_measured_counts =
        parts.add_up && std::isfinite(total) && !std::ranges::equal(*shares, parts.counts, is_near);
    if (parts.has_measured_counts) parts.counts = *shares;
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    gradients[i] = scaled(gradients[i], parts.counts[i]);
    parts.loss_sums[i] *= parts.counts[i];
  }
  return gradients;
}

std::vector<Weights> gradients_alone(Oracle& oracle, const Trial& trial, size_t step, Parts& parts) {
  std::vector<Weights> gradients;
  for (Evaluation& alone : evaluations_alone(oracle, trial, step)) {
    parts.loss_sums[gradients.size()] = alone.loss;
    gradients.push_back(std::move(alone.gradient));
  }
  return gradients;
}

}  // namespace

const Trial& TrialCache::run(const Case& c) {
  const auto known = std::ranges::find(trials_, c, &Trial::c);
  return known != trials_.end() ? *known : trials_.emplace_back(runner_.run(c, RunMode::kHurried));
}

const Parts& TrialCache::parts(const Trial& trial, size_t step, View view) {
  const auto known = std::ranges::find_if(
      parts_, [&](const Known& each) { return each.step == step && each.view == view && each.c == trial.c; });
  if (known != parts_.end()) return known->parts;
  Parts parts{counts_in(trial.c, trial.c.steps[step]), flattened(trial.expected[step].exact.loss_sums)};
  OwnReference* const own = runner_.own_reference();
  std::vector<Weights> updates = own != nullptr         ? measure_parts(*own, trial, step, parts)
                                 : view == View::kAlone ? gradients_alone(runner_.oracle(), trial, step, parts)
                                                        : single_gradients(runner_.oracle(), trial, step);
  for (Weights& update : updates) update = scaled(update, -trial.expected[step].lr);
  parts.products = products_of(updates, observed_update(trial, step));
  parts_.push_back({trial.c, step, view, std::move(parts)});
  return parts_.back().parts;
}

const Differences& TrialCache::differences() {
  if (!differences_) differences_ = runner_.own_reference() != nullptr ? Differences() : find_differences(*this);
  return *differences_;
}

Case FailedTrial::edited(const std::function<void(Case&)>& edit) const {
  Case other = c();
  edit(other);
  return other;
}

bool FailedTrial::is_right_in(const Case& other) const { return outcome_in(*this, other) == Outcome::kHolds; }

bool FailedTrial::is_wrong_in(const Case& other) const { return outcome_in(*this, other) == Outcome::kFails; }

bool FailedTrial::is_cured_by(const std::function<void(Case&)>& edit) const {
  if (edited(edit) == c() || !is_right_in(edited(edit))) return false;
  // With a single token, a wrong value can be the right one by chance, so there are a few tries.
  for (const int variation : {1, 2, 3}) {
    if (!is_right_in(with_other_tokens(edited(edit), variation))) return false;
    if (is_wrong_in(with_other_tokens(c(), variation))) return true;
  }
  return false;
}

bool FailedTrial::always(const std::function<bool(const Trial&)>& predicted) const {
  if (!completed() || !predicted(trial)) return false;
  const Scenario& scenario = property.scenario;
  int confirmed = 0;
  for (int index = 1; index < kSizeCycle && confirmed < 2; ++index) {
    const Declaration& declaration = trials.runner().declaration();
    const Case fresh = generate([&] { return scenario.draw(declaration); }, 0, scenario.name + " again", index);
    if (!admits(declaration, fresh) || run(fresh).observed.status == Trace::Status::kUnsupported) continue;
    if (run(fresh).observed.status != Trace::Status::kCompleted) return false;
    if (run(fresh).expected.empty()) continue;
    if (!predicted(run(fresh))) return false;
    ++confirmed;
  }
  return confirmed > 0;
}

Case with_other_tokens(Case c, int variation) {
  // Padding and the special token keep their meaning.
  std::vector<int> tokens(c.model.vocab_size);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::mt19937 random(variation);
  for (size_t i = 2; i + 1 < tokens.size(); ++i) std::swap(tokens[i], tokens[1 + (random() % i)]);
  c.model.seed += variation;
  for_each_micro_batch(c, [&](MicroBatch& micro_batch) {
    for (Sample& sample : micro_batch) {
      for (int& token : sample.input_ids) token = tokens.at(token);
      for (int& label : sample.labels) label = label == kNoTarget ? label : tokens.at(label);
    }
  });
  return c;
}

bool is_whole(const Trial& trial) {
  return trial.expected.size() == trial.c.steps.size() &&
         std::ranges::all_of(trial.observed.ranks,
                             [&](const auto& rank) { return rank.size() == trial.c.steps.size(); });
}

}  // namespace isoloss::conformance
