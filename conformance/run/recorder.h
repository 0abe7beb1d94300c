// From a trial to a verdict, in the same way for a training loop and for a loss function. A trial that holds is
// counted. One that fails is shrunk, confirmed in fresh processes, diagnosed, measured and given a repro script. One
// fault usually fails many properties, so that is done in full only for the first failure of each cause.
//
// What differs between the two kinds of subject is in a checker: checkers.h.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <list>
#include <string>

#include "isoloss/conformance/generate/generators.h"
#include "isoloss/conformance/judge/time_limit.h"
#include "isoloss/conformance/run/describe.h"
#include "isoloss/conformance/run/pending_result.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/conformance/subject/protocol.h"

namespace isoloss::conformance {

// Records one trial. Several properties usually fail on the same one, and share its further runs.
template <typename Checker>
class Recorder {
 public:
  using Trial = typename Checker::TrialType;
  using Property = typename Checker::PropertyType;
  using Case = decltype(Trial::c);
  using Show = std::function<void(const std::string&)>;

  Recorder(Checker& checker, const Trial& first, const Settings& settings, Show show, Explained explained = {})
      : checker_(checker),
        first_(first),
        settings_(settings),
        show_(std::move(show)),
        explained_(std::move(explained)) {}

  void record(const Property& property, PendingResult& pending) {
    if (!pending.is_to_judge(first_.observed)) return;
    const Judgement judgement = checker_.judge(property, first_);
    pending.count(judgement);
    if (!judgement.fails()) return;
    if (const auto difference = checker_.difference_behind(judgement)) {
      return pending.settle(reports::Verdict::kError, *difference);
    }
    if (!recognise(property, judgement, pending.result)) explain(property, pending.result);
    if (settings_.on_finding && is_finding(pending.result.verdict)) settings_.on_finding(pending.result);
  }

 private:
  static void describe_failure(const Trial& trial, const Judgement& judgement, reports::Result& result) {
    result.message = judgement.message;
    result.details = trial.observed.details;
    result.error = judgement.error;
    result.tolerance = judgement.tolerance;
    result.counterexample = {describe(trial.c), case_to_json(trial.c), judgement.step, judgement.expected,
                             judgement.observed};
  }

  // Whether the case, as it is, shows a cause that has been confirmed already.
  bool recognise(const Property& property, const Judgement& judgement, reports::Result& result) {
    if (explained_.empty() || first_.observed.status != Trace::Status::kCompleted) return false;
    const reports::Result diagnosed{.diagnosis = checker_.diagnose(property, first_, judgement)};
    const auto known = explained_.find(faults_of(diagnosed));
    if (known == explained_.end()) return false;
    describe_failure(first_, judgement, result);
    result.verdict = reports::Verdict::kFail;
    result.diagnosis = diagnosed.diagnosis;
    result.symptom = symptom_of(property, first_);
    result.script = known->second;
    return true;
  }

  void explain(const Property& property, reports::Result& result) {
    const Trial* trial = &fresh_trial(smallest(property));
    if (!checker_.judge(property, *trial).fails()) trial = &fresh_trial(first_.c);
    const bool is_confirmed = checker_.judge(property, *trial).fails() && is_subjects_doing(trial->observed);
    if (!is_confirmed) trial = &first_;

    const Judgement judgement = checker_.judge(property, *trial);
    describe_failure(*trial, judgement, result);
    if (!is_confirmed) {
      result.message +=
          "; but not in fresh processes, so the subject is not deterministic or keeps state between cases";
      return;
    }
    const bool has_hung = trial->observed.status == Trace::Status::kHung;
    result.verdict = has_hung ? reports::Verdict::kHang : reports::Verdict::kFail;
    show_("seeking the cause of a failure");
    const bool is_erratic = varies(property, *trial);
    if (is_erratic)
      result.message += "; the subject is not deterministic: another run of this case gave another result";
    result.diagnosis =
        settings_.diagnose && !is_erratic ? checker_.diagnose(property, *trial, judgement) : reports::Diagnosis{};
    result.symptom = symptom_of(property, *trial);
    result.script = checker_.script(*trial, judgement);
  }

  static bool is_subjects_doing(const Trace& observed) {
    return observed.status != Trace::Status::kError && observed.status != Trace::Status::kUnsupported;
  }

  // Shrinking must not wander from a wrong value to an unrelated crash.
  bool fails_alike(const Property& property, const Trial& trial, const Trial& other) const {
    return trial.observed.status == other.observed.status && checker_.judge(property, trial).fails();
  }

  Case smallest(const Property& property) {
    const auto deadline = std::chrono::steady_clock::now() + settings_.shrink_time;
    return shrink(first_.c, [&](const Case& c) {
      if (!checker_.may_shrink(property, first_.c, c)) return false;
      auto known = std::ranges::find(shrinking_, c, &Trial::c);
      if (known == shrinking_.end()) {
        if (std::chrono::steady_clock::now() > deadline) return false;
        show_("shrinking a failure, at " + describe(c));
        known = shrinking_.insert(known, checker_.run(c, RunMode::kHurried));
      }
      return fails_alike(property, *known, first_);
    });
  }

  const Trial& fresh_trial(const Case& c) {
    const auto known = std::ranges::find(fresh_, c, &Trial::c);
    if (known != fresh_.end()) return *known;
    show_("confirming a failure in fresh processes");
    return fresh_.emplace_back(checker_.run(c, RunMode::kFresh));
  }

  // Whether an earlier run of the same case was wrong by another amount.
  bool varies(const Property& property, const Trial& fresh) const {
    const auto shrunken = std::ranges::find(shrinking_, fresh.c, &Trial::c);
    const Judgement before = checker_.judge(property, shrunken == shrinking_.end() ? first_ : *shrunken);
    const Judgement now = checker_.judge(property, fresh);
    return std::abs(now.error - before.error) > (2 * now.tolerance) + (1e-3 * now.error);
  }

  // The shrunk case differs from seed to seed, so a wrong value is measured on a case of a fixed seed.
  reports::Symptom symptom_of(const Property& property, const Trial& failed) {
    if (failed.observed.status != Trace::Status::kCompleted) return symptom_of_ending(failed.observed);
    for (int index = 0; index < Checker::kMeasuringCases; ++index) {
      const auto& fixed = checker_.measuring_trial(property, index);
      if (!fails_alike(property, fixed, failed)) continue;
      const Judgement judgement = checker_.judge(property, fixed);
      if (!judgement.observed || judgement.expected.value_or(0) == 0) return {judgement.quantity()};
      return {judgement.quantity(), judgement.error / std::abs(*judgement.expected)};
    }
    return {checker_.judge(property, failed).quantity()};
  }

  Checker& checker_;
  const Trial& first_;
  const Settings& settings_;
  Show show_;
  Explained explained_;
  std::list<Trial> shrinking_;
  std::list<Trial> fresh_;
};

}  // namespace isoloss::conformance
