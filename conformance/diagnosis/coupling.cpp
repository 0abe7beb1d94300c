// Whether the loss of a subject that is its own reference can be put together from those of its micro-batches.
#include <algorithm>
#include <array>
#include <cmath>

#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/diagnosis/unsplit.h"
#include "isoloss/conformance/judge/judges.h"

namespace isoloss::conformance {
namespace {

bool has_step(const Trial& trial) { return !trial.expected.empty() && !trial.observed.ranks[0].empty(); }

// Whether the update is some weighting of the micro-batches' own gradients.
bool is_made_of_parts(const Trial& trial, TrialCache& trials) {
  const Products& products = trials.parts(trial, 0).products;
  std::vector<double> shares =
      products.best_weights().value_or(std::vector<double>(trials.parts(trial, 0).counts.size()));
  std::ranges::replace_if(shares, [](double share) { return std::isnan(share); }, 0.0);
  return products.distance_to(shares) <= update_tolerance(trial, 0, std::sqrt(products.observed_squared));
}

// It is, and the unsplit one cannot be.
bool falls_apart(const Trial& trial, TrialCache& trials) {
  return has_step(trial) && !trials.parts(trial, 0).add_up && is_made_of_parts(trial, trials);
}

const Trial& on_one_rank(const FailedTrial& failed, const Window& window) {
  return failed.run(failed.edited([&](Case& c) {
    c.accumulation_steps = static_cast<int>(window.size());
    c.steps = {{window}};
    c.resume_after = 0;
    c.updates_per_rollout = std::min(c.updates_per_rollout, 1);
  }));
}

bool counterexample_falls_apart(const FailedTrial& failed) {
  if (falls_apart(failed.trial, failed.trials)) return true;
  if (failed.c().replicas() == 1 || failed.trials.parts(failed.trial, 0).add_up) return false;
  // A loss may take its statistic over the micro-batches that the ranks have at one time.
  Window all;
  for (const MicroBatch* batch : micro_batches(failed.c().steps[0])) all.push_back(*batch);
  return falls_apart(on_one_rank(failed, all), failed.trials);
}

// Where all samples have one layout, terms that count different things add up, and a coupled loss still does not.
const Trial& with_like_rows(const FailedTrial& failed, int variation) {
  const MicroBatch rows = unsplit_case(failed.trials.runner().declaration(), Rows(6, kRow), variation).steps[0][0][0];
  return on_one_rank(failed, {{rows.begin(), rows.begin() + 3}, {rows.begin() + 3, rows.end()}});
}

bool couples_like_rows(const FailedTrial& failed) {
  return std::ranges::any_of(std::array{0, 1, 2, 3}, [&](int variation) {
    const Trial& trial = with_like_rows(failed, variation);
    if (!has_step(trial)) return false;
    // A statistic such as a standard deviation only scales each micro-batch. Unlike class weights, it gives no mean.
    const Parts& parts = failed.trials.parts(trial, 0);
    return falls_apart(trial, failed.trials) || (parts.has_measured_counts && !parts.is_mean);
  });
}

// A mean is the same for rows that are given twice, whatever each of its terms counts. A choice among the rows' tokens
// is not, and it may happen only on the counterexample's data.
bool couples_copies(const FailedTrial& failed) {
  Window candidates(1);
  for (const MicroBatch* batch : micro_batches(failed.c().steps[0])) {
    candidates[0].insert(candidates[0].end(), batch->begin(), batch->end());
    candidates.push_back(*batch);
  }
  return std::ranges::any_of(candidates, [&](const MicroBatch& rows) {
    const Trial& once = on_one_rank(failed, {rows});
    const Trial& twice = on_one_rank(failed, {rows, rows});
    if (!has_step(once) || !has_step(twice)) return false;
    const Expected& want = twice.expected[0];
    const Products products = products_of({once.expected[0].exact.gradient}, want.exact.gradient);
    const double factor = products.gram[0][0] == 0 ? 0 : products.with_observed[0] / products.gram[0][0];
    return products.distance_to({factor}) > 4 * want.gradient_tolerance * std::sqrt(products.observed_squared);
  });
}

// The unsplit loss is a mean, but a micro-batch's gradient has another direction in the step than alone.
bool weighs_terms_apart(const FailedTrial& failed) {
  if (failed.judgement.step != 0 || !failed.trials.parts(failed.trial, 0).add_up || !has_uneven_counts(failed.c()) ||
      judge_replicas(failed.trial).fails() || is_made_of_parts(failed.trial, failed.trials))
    return false;
  const Trial& even = with_like_rows(failed, 0);
  return has_step(even) && !judge_update(even).fails();
}

}  // namespace

std::vector<std::string> with_coupling(const FailedTrial& failed, std::vector<std::string> faults) {
  const Aspect aspect = failed.judgement.aspect;
  if (failed.trials.runner().own_reference() == nullptr || failed.c().evaluate || !has_step(failed.trial) ||
      (aspect != Aspect::kLoss && aspect != Aspect::kUpdate) ||
      micro_batches(failed.c().steps[failed.judgement.step]).size() == 1)
    return faults;
  const bool has_own_data = failed.trials.runner().declaration().has_own_data;
  std::vector<std::string> others = faults;
  std::erase_if(others, [](const std::string& id) { return id == "mean-of-means" || id == "mean-of-rank-means"; });
  if (counterexample_falls_apart(failed)) {
    const bool couples = has_own_data || couples_like_rows(failed) || couples_copies(failed);
    others.emplace_back(couples ? "batch-coupled" : "aux-loss-scale");
    return others;
  }
  // In a small case, coupling may only change the length of each micro-batch's gradient, and so pass for a count.
  const bool may_hide = faults.empty() || (others.empty() && failed.trials.parts(failed.trial, 0).has_measured_counts);
  if (may_hide && !has_own_data && couples_like_rows(failed)) return {"batch-coupled"};
  if (faults.empty() && !has_own_data && weighs_terms_apart(failed)) {
    return {couples_copies(failed) ? "batch-coupled" : "aux-loss-scale"};
  }
  return faults;
}

}  // namespace isoloss::conformance
