#pragma once

#include <optional>
#include <string>

#include "isoloss/conformance/diagnosis/failed_trial.h"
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

}  // namespace isoloss::conformance
