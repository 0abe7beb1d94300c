#include "isoloss/conformance/investigation.h"

#include <algorithm>
#include <cmath>

#include "isoloss/conformance/describe.h"
#include "isoloss/conformance/diagnosis/diagnose.h"
#include "isoloss/conformance/judges.h"
#include "isoloss/conformance/protocol.h"
#include "isoloss/conformance/shrink.h"

namespace isoloss::conformance {
namespace {

std::string quantity_of(const Judgement& judgement) {
  return judgement.aspect == Aspect::kValue ? judgement.value : name_of(judgement.aspect);
}

bool is_about_a_value(const Judgement& judgement) {
  return judgement.aspect == Aspect::kLoss || judgement.aspect == Aspect::kUpdate || judgement.aspect == Aspect::kValue;
}

Failure failure_of(const Trial& trial, const Judgement& judgement, Seconds timeout) {
  // A script's ranks also spend seconds on imports. Nobody wants to wait a minute for a hang that is known to come.
  const bool hung = trial.observed.status == Observation::Status::kHung;
  Failure failure{.quantity = quantity_of(judgement),
                  .step = judgement.step,
                  .rank = judgement.rank,
                  .values = judgement.values,
                  .tolerance = judgement.tolerance,
                  .seconds = hung ? std::min(timeout.count(), 20.0) + 15 : timeout.count() + 60};
  for (int step = 0; step < std::ssize(trial.c.steps); ++step) {
    if (!trial.c.evaluate && !overflows(trial.c, trial.c.steps[step])) failure.applied.push_back(step);
  }
  return failure;
}

}  // namespace

reports::Symptom symptom_of_ending(const Observation& observed) {
  if (observed.status == Observation::Status::kHung) return {.kind = "hang"};
  constexpr std::string_view kRaised = " raised ";
  const size_t at = observed.message.find(kRaised);
  if (at == std::string::npos) return {.kind = "crash"};
  const std::string rest = observed.message.substr(at + kRaised.size());
  return {.kind = "raises " + rest.substr(0, rest.find_first_of(":; "))};
}

// Shrinking must not wander from a wrong value to an unrelated crash.
bool Investigation::fails_alike(const Property& property, const Trial& trial) const {
  return trial.observed.status == first_.observed.status && judge(property, trial).fails();
}

Case Investigation::smallest(const Property& property) {
  const auto deadline = std::chrono::steady_clock::now() + settings_.shrink_time;
  // Uneven counts would turn any failure of such a subject into the one that is known.
  const bool keeps_counts_equal = lab_.declaration().averages_means && !has_uneven_counts(first_.c);
  return shrink(first_.c, [&](const Case& c) {
    if (!property.scenario.accepts(lab_.declaration(), c) || (keeps_counts_equal && has_uneven_counts(c))) return false;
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

// Whether an earlier run of the same case was wrong by another amount.
bool Investigation::varies(const Property& property, const Trial& fresh) const {
  const auto shrunken = std::ranges::find(shrinking_, fresh.c, &Trial::c);
  const Judgement before = judge(property, shrunken == shrinking_.end() ? first_ : *shrunken);
  const Judgement now = judge(property, fresh);
  return std::abs(now.error - before.error) > 2 * now.tolerance + 1e-3 * now.error;
}

// The shrunk case differs from seed to seed, so a wrong value is measured on the first case of a seed of its own.
reports::Symptom Investigation::symptom_of(const Property& property, const Trial& failed) {
  if (failed.observed.status != Observation::Status::kCompleted) return symptom_of_ending(failed.observed);
  const Trial& fixed = experiments_.run(draw_from(property.scenario, lab_.declaration(), kMeasuringSeed, 0).c);
  const bool shows_it = fixed.observed.status == Observation::Status::kCompleted && judge(property, fixed).fails();
  const Judgement judgement = judge(property, shows_it ? fixed : failed);
  reports::Symptom symptom{.kind = quantity_of(judgement)};
  if (shows_it && judgement.observed && judgement.expected.value_or(0) != 0)
    symptom.size = judgement.error / std::abs(*judgement.expected);
  return symptom;
}

void Investigation::explain(const Property& property, reports::Result& result) {
  if (const Judgement first = judge(property, first_); is_about_a_value(first)) {
    show_("comparing with the reference where nothing is split");
    if (const Differences& differences = experiments_.differences(); differences.account_for(first)) {
      result.verdict = reports::Verdict::kError;
      result.message = differences.message();
      return;
    }
  }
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
    result.message += kNotRepeated;
    return;
  }
  result.verdict =
      trial->observed.status == Observation::Status::kHung ? reports::Verdict::kHang : reports::Verdict::kFail;
  show_("seeking the cause of a failure");
  const bool is_erratic = varies(property, *trial);
  if (is_erratic) result.message += "; the subject is not deterministic: another run of this case gave another result";
  result.diagnosis =
      settings_.diagnose && !is_erratic ? diagnose({experiments_, property, *trial, judgement}) : reports::Diagnosis{};
  result.symptom = symptom_of(property, *trial);
  result.script = lab_.subject().script(trial->c, failure_of(*trial, judgement, lab_.timeout())).value_or("");
}

}  // namespace isoloss::conformance
