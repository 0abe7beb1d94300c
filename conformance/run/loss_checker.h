#pragma once

#include <optional>
#include <string>

#include "isoloss/conformance/judge/loss_function.h"
#include "isoloss/conformance/suites/kernel.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

// What recorder.h needs to know about a loss function.
class LossChecker {
 public:
  using TrialType = LossTrial;
  using PropertyType = LossProperty;
  // One for each dtype.
  static constexpr int kMeasuringCases = 3;

  explicit LossChecker(LossFunction& function) : function_(function) {}

  // The property's case, without what this function need not be able to do.
  LossCase draw(const LossProperty& property, uint64_t seed, int index) const;
  LossCase fitted(LossCase c) const;

  LossTrial run(const LossCase& c, RunMode mode) { return function_.run(c, mode); }
  Judgement judge(const LossProperty& property, const LossTrial& trial) const;
  // A loss function has one right answer, so it cannot merely differ.
  static std::optional<std::string> difference_behind(const Judgement& /*failure*/) { return std::nullopt; }
  static bool may_shrink(const LossProperty& /*property*/, const LossCase& /*first*/, const LossCase& /*smaller*/) {
    return true;
  }
  reports::Diagnosis diagnose(const LossProperty& property, const LossTrial& trial, const Judgement& judgement);
  LossTrial measuring_trial(const LossProperty& property, int index);
  std::string script(const LossTrial& trial, const Judgement& judgement) {
    return function_.script(trial.c, judgement);
  }

 private:
  LossFunction& function_;
};

}  // namespace isoloss::conformance
