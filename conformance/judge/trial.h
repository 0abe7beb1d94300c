#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "isoloss/conformance/judge/expectation.h"
#include "isoloss/conformance/judge/time_limit.h"

namespace isoloss::conformance {

// One run of a case, with all that a property needs to judge it.
struct Trial {
  Case c;
  Weights initial;
  Trace observed;
  // Ends before the first step that has no trustworthy answer: one that is ill-conditioned, or that starts from weights
  // which are missing, not finite, or not the same on all ranks.
  std::vector<Expected> expected;
};

Trial run_trial(Subject& subject, Oracle& oracle, const Case& c, const RunOptions& options);

// Joins the stages of what was observed, and tells a refusal, or another model, from a failure.
void settle_trace(Trial& trial, const Declaration& declaration);

// The one set of weights that the ranks hold after a step, if there is one.
std::optional<Weights> weights_after(const Case& c, const Trace& observed, size_t step);

class OwnReference;

// Runs trials of one subject. The declaration is the subject's, with the user's limits applied.
class TrialRunner {
 public:
  TrialRunner(Subject& subject, Oracle& oracle, Declaration declaration, Seconds timeout);

  Trial run(const Case& c, RunMode mode = RunMode::kUsual);

  const Declaration& declaration() const { return declaration_; }
  Subject& subject() { return subject_; }
  Oracle& oracle() { return oracle_; }
  OwnReference* own_reference() { return own_.get(); }  // null unless the subject is that
  const TimeLimit& limit() const { return limit_; }

 private:
  Subject& subject_;
  std::shared_ptr<OwnReference> own_;
  Oracle& oracle_;
  Declaration declaration_;
  TimeLimit limit_;
};

}  // namespace isoloss::conformance
