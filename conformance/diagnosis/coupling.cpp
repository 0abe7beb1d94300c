// Whether the loss of a subject that is its own reference can be put together from those of its micro-batches.
#include <algorithm>
#include <array>
#include <cmath>

#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/diagnosis/unsplit.h"

namespace isoloss::conformance {
namespace {

bool has_step(const Trial& trial) { return !trial.expected.empty() && !trial.observed.ranks[0].empty(); }

// The update is made of the micro-batches' own gradients, and the unsplit one cannot be.
bool falls_apart(const Trial& trial, TrialCache& trials) {
  if (!has_step(trial)) return false;
  const Parts& parts = trials.parts(trial, 0);
  std::vector<double> shares = parts.products.best_weights().value_or(std::vector<double>(parts.counts.size()));
  std::ranges::replace_if(shares, [](double share) { return std::isnan(share); }, 0.0);
  return !parts.add_up &&
         parts.products.distance_to(shares) <= update_tolerance(trial, 0, std::sqrt(parts.products.observed_squared));
}

bool falls_apart_on_one_rank(const FailedTrial& failed, const Window& window) {
  const Case c = failed.edited([&](Case& each) {
    each.accumulation_steps = static_cast<int>(window.size());
    each.steps = {{window}};
    each.resume_after = 0;
    each.updates_per_rollout = std::min(each.updates_per_rollout, 1);
  });
  return falls_apart(failed.run(c), failed.trials);
}

bool counterexample_falls_apart(const FailedTrial& failed) {
  if (falls_apart(failed.trial, failed.trials)) return true;
  if (failed.c().replicas() == 1 || failed.trials.parts(failed.trial, 0).add_up) return false;
  // A loss may take its statistic over the micro-batches that the ranks have at one time.
  Window all;
  for (const MicroBatch* batch : micro_batches(failed.c().steps[0])) all.push_back(*batch);
  return falls_apart_on_one_rank(failed, all);
}

// Where all samples have one layout, terms that count different things add up, and a coupled loss still does not.
bool like_rows_fall_apart(const FailedTrial& failed) {
  return std::ranges::any_of(std::array{0, 1}, [&](int variation) {
    const MicroBatch rows = unsplit_case(failed.trials.runner().declaration(), Rows(6, kRow), variation).steps[0][0][0];
    return falls_apart_on_one_rank(failed, {{rows.begin(), rows.begin() + 3}, {rows.begin() + 3, rows.end()}});
  });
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
    others.emplace_back(has_own_data || like_rows_fall_apart(failed) ? "batch-coupled" : "aux-loss-scale");
    return others;
  }
  // In a small case, coupling may only change the length of each micro-batch's gradient, and so pass for a count.
  const bool may_hide = faults.empty() || (others.empty() && failed.trials.parts(failed.trial, 0).has_measured_counts);
  if (may_hide && !has_own_data && like_rows_fall_apart(failed)) return {"batch-coupled"};
  return faults;
}

}  // namespace isoloss::conformance
