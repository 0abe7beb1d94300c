// Faults on the gradient's way from the window to the weights: clearing, clipping and the schedule. Code spells each in
// many ways, so the tests ask what a failure needs, and do not predict one exact value.
#include <algorithm>
#include <cmath>

#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/diagnosis/unsplit.h"
#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

bool is_wrong_update(const FailedTrial& failed) { return failed.judgement.aspect == Aspect::kUpdate; }

void drop_schedule(Case& c) { c.lr_decay = 1; }

// What the update has beyond the right one is, in each parameter, a positive multiple of the update before it.
bool repeats_last_update(const Trial& trial, size_t step) {
  if (trial.expected.size() <= step || trial.observed.ranks[0].size() <= step) return false;
  const Weights update = observed_update(trial, step);
  const Weights last = observed_update(trial, step - 1);
  const Weights excess = plus(update, trial.expected[step].update, -1);
  double unexplained = 0;
  for (const auto& entry : excess) {
    const Weights part{entry};
    const Weights before{{entry.first, last.at(entry.first)}};
    const double factor = norm(before) == 0 ? 0 : std::max(0.0, dot(part, before) / dot(before, before));
    unexplained = std::hypot(unexplained, distance(part, scaled(before, factor)));
  }
  return unexplained <= update_tolerance(trial, step, norm(update)) && unexplained < norm(excess) / 4;
}

bool gradient_not_cleared(const FailedTrial& failed) {
  const auto step = static_cast<size_t>(failed.judgement.step);
  if (!is_wrong_update(failed) || step == 0) return false;
  const Case plain = failed.edited([](Case& c) {
    c.momentum = 0;
    c.max_grad_norm.reset();
  });
  // In a small model, one step's gradient can lie along the last one's by chance.
  return std::ranges::all_of(std::array{plain, with_other_tokens(plain, 1)}, [&](const Case& c) {
    const Trial& trial = failed.run(c);
    return repeats_last_update(trial, step) && !factor_of(trial, step, trial.expected[step].update);
  });
}

// The same micro-batches, all in one rank's window.
void join_ranks(Case& c) {
  c.accumulation_steps *= c.replicas();
  for (Step& step : c.steps) {
    Window all;
    for (const Window& window : step) all.insert(all.end(), window.begin(), window.end());
    step = {all};
  }
}

// The failure needs both clipping and a second micro-batch, and the update points in another direction. A wrong limit
// would only change its length.
bool clips_each_micro_batch(const FailedTrial& failed) {
  const auto is_turned = [&](int variation) {
    const Trial& trial = failed.run(with_other_tokens(failed.c(), variation));
    return is_whole(trial) && !factor_of(trial, 0, trial.expected[0].update);
  };
  return failed.is_cured_by([](Case& c) { c.max_grad_norm.reset(); }) && failed.is_cured_by(join_micro_batches) &&
         (is_turned(1) || is_turned(2));
}

// Code that clips before it reduces is wrong on several ranks even with one micro-batch each, so one rank is asked.
bool clip_in_window(const FailedTrial& failed) {
  if (!is_wrong_update(failed) || !failed.c().max_grad_norm) return false;
  const Case joined = failed.edited(join_ranks);
  if (!failed.is_wrong_in(joined) || !is_whole(failed.run(joined))) return clips_each_micro_batch(failed);
  return clips_each_micro_batch({failed.trials, failed.property, failed.run(joined), failed.judgement});
}

// How many times the schedule advances from the first step to the second under this split.
std::optional<int> pace_of_schedule(const FailedTrial& failed, int ranks, int length) {
  const Declaration& declaration = failed.trials.runner().declaration();
  Case c = unsplit_case(declaration, {kRow}, 0, /*steps=*/2);
  for (Step& step : c.steps) step.assign(ranks, Window(length, step[0][0]));
  c.accumulation_steps = length;
  c.lr_decay = 0.5;
  const Trial& trial = failed.run(c);
  if (!is_whole(trial)) return std::nullopt;
  const auto first = factor_of(trial, 0, trial.expected[0].update);
  const auto second = factor_of(trial, 1, trial.expected[1].update);
  if (!first || !second) return std::nullopt;
  const double pace = 1 + (std::log(*second / *first) / std::log(c.lr_decay));
  return std::abs(pace - std::round(pace)) < 0.2 ? std::optional(static_cast<int>(std::lround(pace))) : std::nullopt;
}

bool needs_schedule(const FailedTrial& failed) { return is_wrong_update(failed) && failed.is_cured_by(drop_schedule); }

bool schedule_per_rank(const FailedTrial& failed) {
  if (failed.c().replicas() == 1 || !needs_schedule(failed)) return false;
  const int ranks = std::min(3, failed.trials.runner().declaration().max_world);
  return pace_of_schedule(failed, 1, 1) == 1 && pace_of_schedule(failed, ranks, 1) == ranks;
}

bool schedule_per_micro_batch(const FailedTrial& failed) {
  return failed.c().accumulation_steps > 1 && needs_schedule(failed) && pace_of_schedule(failed, 1, 1) == 1 &&
         pace_of_schedule(failed, 1, 3) == 3;
}

// The momentum is left out, since it may be lost as well.
bool schedule_not_restored(const FailedTrial& failed) {
  if (!is_wrong_update(failed) || failed.c().resume_after == 0 || failed.c().lr_decay == 1) return false;
  const Case plain = failed.edited([](Case& c) { c.momentum = 0; });
  Case unbroken = plain;
  unbroken.resume_after = 0;
  Case constant = plain;
  drop_schedule(constant);
  return failed.is_wrong_in(plain) && failed.is_right_in(unbroken) && failed.is_right_in(constant);
}

}  // namespace

std::vector<Hypothesis> optimizer_hypotheses() {
  return {{"gradient-not-cleared", gradient_not_cleared},
          {"clip-in-window", clip_in_window},
          {"schedule-per-rank", schedule_per_rank, /*is_independent=*/true},
          {"schedule-per-micro-batch", schedule_per_micro_batch, /*is_independent=*/true},
          {"schedule-not-restored", schedule_not_restored}};
}

}  // namespace isoloss::conformance
