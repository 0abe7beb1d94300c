#include <algorithm>

#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/run/checkers.h"

namespace isoloss::conformance {
namespace {

bool is_about_a_value(const Judgement& judgement) {
  return judgement.aspect == Aspect::kLoss || judgement.aspect == Aspect::kUpdate || judgement.aspect == Aspect::kValue;
}

ReproFacts facts_of(const Trial& trial, const Judgement& judgement, Seconds timeout) {
  // A script's ranks also spend seconds on imports. Nobody wants to wait a minute for a hang that is known to come.
  const bool hung = trial.observed.status == Trace::Status::kHung;
  ReproFacts failure{.quantity = judgement.quantity(),
                     .ending = trial.observed.message,
                     .hung = hung,
                     .step = judgement.step,
                     .values = judgement.values,
                     .seconds = hung ? std::min(timeout.count(), 20.0) + 15 : timeout.count() + 60};
  for (int step = 0; step < std::ssize(trial.c.steps); ++step) {
    if (!trial.c.evaluate && !overflows(trial.c, trial.c.steps[step])) failure.applied.push_back(step);
  }
  return failure;
}

}  // namespace

Judgement TrainingChecker::judge(const Property& property, const Trial& trial) {
  return conformance::judge(property, trial);
}

std::optional<std::string> TrainingChecker::difference_behind(const Judgement& failure) {
  if (!is_about_a_value(failure) || !trials_.differences().account_for(failure)) return std::nullopt;
  return trials_.differences().message();
}

bool TrainingChecker::may_shrink(const Property& property, const Case& first, const Case& smaller) const {
  // Uneven counts would turn any failure of such a subject into the one that is known.
  if (declaration().averages_means && !has_uneven_counts(first) && has_uneven_counts(smaller)) return false;
  return property.scenario.accepts(declaration(), smaller);
}

reports::Diagnosis TrainingChecker::diagnose(const Property& property, const Trial& trial, const Judgement& judgement) {
  return conformance::diagnose({trials_, property, trial, judgement});
}

const Trial& TrainingChecker::measuring_trial(const Property& property, int index) {
  return trials_.run(draw_from(property.scenario, declaration(), /*seed=*/0, index).c);
}

std::string TrainingChecker::script(const Trial& trial, const Judgement& judgement) {
  // A script is tried before it is kept, which would cost another time-out.
  if (limit().is_exhausted()) return "";
  return runner_.subject().script(trial.c, facts_of(trial, judgement, limit().full())).value_or("");
}

LossCase LossChecker::draw(const LossProperty& property, uint64_t seed, int index) const {
  LossCase c;
  draw_with([&] { c = draw_loss_case(property); }, seed, property.name, index);
  return fitted(c);
}

LossCase LossChecker::fitted(LossCase c) const {
  c.uneven_shards = c.uneven_shards && function_.is_ours();
  if (!function_.takes("label_smoothing")) c.label_smoothing = 0;
  return c;
}

Judgement LossChecker::judge(const LossProperty& property, const LossTrial& trial) const {
  return conformance::judge(trial, property.aspect, function_.is_ours());
}

reports::Diagnosis LossChecker::diagnose(const LossProperty& property, const LossTrial& trial,
                                         const Judgement& /*judgement*/) {
  if (trial.observed.status == Trace::Status::kHung) return {};
  return conformance::diagnose(function_, trial, property.aspect);
}

LossTrial LossChecker::measuring_trial(const LossProperty& property, int index) {
  return function_.run(draw(property, /*seed=*/0, index));
}

}  // namespace isoloss::conformance
