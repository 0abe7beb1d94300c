#pragma once

#include <optional>
#include <string>

#include "isoloss/conformance/diagnosis/failed_trial.h"
#include "isoloss/conformance/judge/loss_trial.h"
#include "isoloss/conformance/suites/kernel.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

// What recorder.h needs to know about a training loop.
class TrainingChecker {
 public:
  using TrialType = Trial;
  using PropertyType = Property;
  // A scenario's first case holds all of its edges.
  static constexpr int kMeasuringCases = 1;

  TrainingChecker(Subject& subject, Oracle& oracle, Declaration declaration, Seconds timeout)
      : runner_(subject, oracle, std::move(declaration), timeout), trials_(runner_) {}

  const Declaration& declaration() const { return runner_.declaration(); }
  const TimeLimit& limit() const { return runner_.limit(); }

  Trial run(const Case& c, RunMode mode) { return runner_.run(c, mode); }
  static Judgement judge(const Property& property, const Trial& trial);
  // What to tell the user, if the failure only shows that the subject differs from the reference.
  std::optional<std::string> difference_behind(const Judgement& failure);
  bool may_shrink(const Property& property, const Case& first, const Case& smaller) const;
  reports::Diagnosis diagnose(const Property& property, const Trial& trial, const Judgement& judgement);
  const Trial& measuring_trial(const Property& property, int index);
  std::string script(const Trial& trial, const Judgement& judgement);

 private:
  TrialRunner runner_;
  TrialCache trials_;
};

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
