#include "isoloss/conformance/run/loss_checker.h"

#include "isoloss/conformance/diagnosis/kernel_hypotheses.h"
#include "isoloss/conformance/generate/draw.h"

namespace isoloss::conformance {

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
