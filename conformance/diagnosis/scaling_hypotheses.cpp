#include <algorithm>
#include <cmath>

#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

using NormOf = std::function<double(const Trial&, const Weights& gradient, const std::string& parameter)>;

// The update is the right one, but clipped as if the gradient had this norm. Without clipping it is right.
bool clips_by(const FailedTrial& failed, const NormOf& norm_of) {
  if (failed.judgement.aspect != Aspect::kUpdate || !failed.c().max_grad_norm) return false;
  const auto predicted = [&](const Trial& trial) {
    return updates_are(trial, [&](size_t step) {
      const Expected& want = trial.expected[step];
      Weights update = want.exact.gradient;
      for (auto& [name, values] : update) {
        const double clip =
            std::min(1.0, trial.c.max_grad_norm.value_or(INFINITY) / norm_of(trial, want.exact.gradient, name));
        for (double& value : values) value *= -want.lr * clip;
      }
      return update;
    });
  };
  return failed.always(predicted) && failed.is_cured_by([](Case& c) { c.max_grad_norm.reset(); });
}

bool clip_before_unscale(const FailedTrial& failed) {
  return clips_by(failed, [](const Trial& trial, const Weights& gradient, const std::string&) {
    return norm(gradient) * (trial.c.scaler ? trial.c.scaler->initial : 1);
  });
}

double norm_of_stage(const Case& c, Weights gradient, int stage) {
  std::erase_if(gradient, [&](const auto& entry) { return stage_of(c, entry.first) != stage; });
  return norm(gradient);
}

bool norm_partial(const FailedTrial& failed) {
  const std::vector<NormOf> norms{
      [](const Trial& t, const Weights& g, const std::string&) { return norm(g) * std::sqrt(t.c.replicas()); },
      [](const Trial& t, const Weights& g, const std::string& name) {
        return norm_of_stage(t.c, g, stage_of(t.c, name));
      },
      [](const Trial& t, const Weights& g, const std::string&) { return norm_of_stage(t.c, g, 0); },
      [](const Trial& t, const Weights& g, const std::string&) { return norm_of_stage(t.c, g, t.c.stages() - 1); }};
  return std::ranges::any_of(norms, [&](const NormOf& norm_of) { return clips_by(failed, norm_of); });
}

// At the first overflow, exactly the ranks that had one keep their weights.
bool overflow_rank_local(const FailedTrial& failed) {
  if (failed.c().replicas() == 1 || !failed.c().model.overflows) return false;
  return failed.always([](const Trial& trial) {
    const auto found = std::ranges::find_if(trial.c.steps, [&](const Step& step) { return overflows(trial.c, step); });
    const auto step = static_cast<size_t>(found - trial.c.steps.begin());
    if (step >= trial.expected.size()) return false;
    bool is_local = trial.c.replicas() == 1;
    for (size_t rank = 0; rank < found->size(); ++rank) {
      if (trial.observed.ranks[rank].size() <= step) return false;
      const bool stayed = norm(observed_update(trial, step, rank)) == 0;
      if (stayed != overflows(trial.c, {(*found)[rank]})) return false;
      is_local = is_local || !stayed;
    }
    return is_local;
  });
}

// A gradient is unscaled by the factor that its own step has just doubled.
bool unscales_by_next_factor(const FailedTrial& failed) {
  const std::optional<Scaler>& scaler = failed.c().scaler;
  if (failed.judgement.aspect != Aspect::kUpdate || !scaler || !scaler->is_dynamic()) return false;
  const Case plain = failed.edited([](Case& c) { c.momentum = 0; });
  return std::ranges::all_of(std::array{plain, with_other_tokens(plain, 1)}, [&](const Case& c) {
    const Trial& trial = failed.run(c);
    return failed.is_wrong_in(c) && updates_are(trial, [&](size_t step) {
             const double used = step == 0 ? scaler->initial : trial.expected[step - 1].scale;
             return scaled(trial.expected[step].update, used / trial.expected[step].scale);
           });
  });
}

bool schedule_on_skip(const FailedTrial& failed) {
  return failed.judgement.aspect == Aspect::kUpdate && failed.c().model.overflows &&
         failed.always([](const Trial& trial) {
           return updates_are(trial, [&](size_t step) {
             return scaled(trial.expected[step].update,
                           trial.c.lr * std::pow(trial.c.lr_decay, step) / trial.expected[step].lr);
           });
         });
}

// The reported factors are those of a scaler that loses its count of clean steps at the resume, and perhaps its factor.
bool restarts(const Trial& trial, bool loses_factor) {
  if (!trial.c.scaler || !trial.c.scaler->is_dynamic()) return true;
  double scale = trial.c.scaler->initial;
  int clean_steps = 0;
  for (int step = 0; step < std::ssize(trial.observed.ranks[0]); ++step) {
    if (step == trial.c.resume_after) {
      clean_steps = 0;
      if (loses_factor) scale = trial.c.scaler->initial;
    }
    if (++clean_steps % trial.c.scaler->growth_interval == 0) scale *= 2;
    if (trial.observed.ranks[0][step].numbers("scale") != std::vector{scale}) return false;
  }
  return true;
}

bool scaler_not_restored(const FailedTrial& failed) {
  if (failed.judgement.value != "scale" || failed.c().resume_after == 0) return false;
  // A scaler that never grows looks the same until it is left to run unbroken.
  const Trial& unbroken = failed.run(failed.edited([](Case& c) { c.resume_after = 0; }));
  return is_whole(unbroken) && !failed.property.judge(unbroken).fails() && (failed.always([](const Trial& trial) {
           return restarts(trial, true);
         }) || failed.always([](const Trial& trial) { return restarts(trial, false); }));
}

}  // namespace

std::vector<Hypothesis> scaling_hypotheses() {
  return {{"clip-before-unscale", clip_before_unscale}, {"norm-partial", norm_partial},
          {"overflow-rank-local", overflow_rank_local}, {"amp-scale-leak", unscales_by_next_factor},
          {"schedule-on-skip", schedule_on_skip},       {"scaler-not-restored", scaler_not_restored}};
}

}  // namespace isoloss::conformance
