#pragma once

#include "isoloss/conformance/judge/time_limit.h"
#include "isoloss/conformance/judge/trial.h"

namespace isoloss::conformance {

// Runs trials of one subject. The declaration is the subject's, with the user's limits applied.
class TrialRunner {
 public:
  TrialRunner(Subject& subject, Oracle& oracle, Declaration declaration, Seconds timeout)
      : subject_(subject), oracle_(oracle), declaration_(std::move(declaration)), limit_(timeout) {}

  Trial run(const Case& c, RunMode mode = RunMode::kUsual);

  const Declaration& declaration() const { return declaration_; }
  Subject& subject() { return subject_; }
  Oracle& oracle() { return oracle_; }
  const TimeLimit& limit() const { return limit_; }

 private:
  Subject& subject_;
  Oracle& oracle_;
  Declaration declaration_;
  TimeLimit limit_;
};

}  // namespace isoloss::conformance
