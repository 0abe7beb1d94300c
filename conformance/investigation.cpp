#include "isoloss/conformance/investigation.h"

#include <algorithm>

#include "isoloss/conformance/describe.h"
#include "isoloss/conformance/protocol.h"
#include "isoloss/conformance/shrink.h"

namespace isoloss::conformance {

Judgement judge(const Property& property, const Trial& trial) {
  switch (trial.observed.status) {
    case Observation::Status::kCompleted:
      return property.judge(trial);
    case Observation::Status::kFailed:
    case Observation::Status::kHung:
      if (property.judges_failures) return property.judge(trial);
      return {.outcome = Judgement::Outcome::kFails, .message = trial.observed.message};
    default:
      return {.outcome = Judgement::Outcome::kInconclusive};
  }
}

// Shrinking must not wander from a wrong value to an unrelated crash.
bool Investigation::fails_alike(const Property& property, const Trial& trial) const {
  return trial.observed.status == first_.observed.status && judge(property, trial).fails();
}

Case Investigation::smallest(const Property& property) {
  const auto deadline = std::chrono::steady_clock::now() + shrink_time_;
  return shrink(first_.c, [&](const Case& c) {
    if (!admits(lab_.declaration(), c) || !property.scenario.covers(c)) return false;
    auto known = std::ranges::find(shrinking_, c, &Trial::c);
    if (known == shrinking_.end()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      show_("shrinking a failure, at " + describe(c));
      known = shrinking_.insert(known, lab_.run_hurried(c));
    }
    return fails_alike(property, *known);
  });
}

const Trial& Investigation::fresh_trial(const Case& c) {
  const auto known = std::ranges::find(fresh_, c, &Trial::c);
  if (known != fresh_.end()) return *known;
  show_("confirming a failure in fresh processes");
  return fresh_.emplace_back(lab_.run_fresh(c));
}

void Investigation::explain(const Property& property, reports::Result& result) {
  const Trial* trial = &fresh_trial(smallest(property));
  if (!judge(property, *trial).fails()) trial = &fresh_trial(first_.c);
  const bool confirmed = judge(property, *trial).fails();
  if (!confirmed) trial = &first_;

  const Judgement judgement = judge(property, *trial);
  result.message = judgement.message;
  result.details = trial->observed.details;
  result.error = judgement.error;
  result.tolerance = judgement.tolerance;
  result.counterexample = {describe(trial->c), case_to_json(trial->c), judgement.step, judgement.expected,
                           judgement.observed};
  if (!confirmed) {
    result.verdict = reports::Verdict::kError;
    result.message += "; but not in fresh processes, so the subject is not deterministic or keeps state between cases";
    return;
  }
  result.verdict =
      trial->observed.status == Observation::Status::kHung ? reports::Verdict::kHang : reports::Verdict::kFail;
  result.diagnosis = {.message = judgement.message};
}

}  // namespace isoloss::conformance
