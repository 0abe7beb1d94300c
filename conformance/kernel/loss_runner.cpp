#include "isoloss/conformance/kernel/loss_runner.h"

#include <algorithm>
#include <cmath>

#include "isoloss/conformance/diagnosis/kernel_hypotheses.h"
#include "isoloss/conformance/draw.h"
#include "isoloss/conformance/investigation.h"

namespace isoloss::conformance {
namespace {

using reports::Result;
using reports::Verdict;
using Status = Observation::Status;

// Sizes only, so that a smaller case is still one of its property.
std::vector<LossCase> smaller_than(const LossCase& c) {
  std::vector<LossCase> cases;
  const auto add = [&](int rows, int ignored, int vocab) {
    LossCase next = c;
    next.rows = rows, next.ignored = ignored, next.vocab = vocab;
    // Under an fp16 scale of 65536, one target's gradient alone may overflow.
    const int least_targets = std::min(c.targets(), c.upstream > 32768 ? 2 : 1);
    if (next != c && next.is_valid() && next.targets() >= least_targets) cases.push_back(next);
  };
  const int one_ignored = std::min(c.ignored, 1);
  for (const int rows : {1, 2, 3, c.rows / 2}) {
    if (rows <= c.rows) add(rows, one_ignored, c.vocab);
  }
  // Without leaving the multiples of 64, if it is one: an odd size would bring in another kind of fault.
  for (const int vocab : {64 * c.shards + c.vocab % 64, c.vocab / 128 * 64 + c.vocab % 64}) {
    if (vocab < c.vocab) add(c.rows, c.ignored, vocab);
  }
  return cases;
}

LossCase drawn(const LossProperty& property, uint64_t seed, int index) {
  LossCase c;
  draw_with([&] { c = draw_loss_case(property); }, seed, property.name, index);
  return c;
}

class LossCheck {
 public:
  LossCheck(LossFunction& function, const LossProperty& property)
      : function_(function), property_(property), result_{.property = property.name, .verdict = Verdict::kPass} {
    if (!property.keyword.empty() && !function.takes(property.keyword)) {
      settle(Verdict::kUnsupported, "the function has no argument `" + property.keyword + "`");
    } else if (property.is_ours && !function.is_ours()) {
      settle(Verdict::kUnsupported, "only isoloss's own ops promise this");
    } else if (function.timeouts() >= kMostTimeouts) {
      settle(Verdict::kError, "not run, since the function kept running out of time");
    }
  }

  bool is_open() const { return result_.verdict == Verdict::kPass; }

  void try_case(LossCase c, Seconds shrink_time) {
    c = fitted(c);
    const LossTrial trial = c.shards <= function_.most_ranks()
                                ? function_.run(c)
                                : LossTrial{c, {Status::kUnsupported, "each shard needs a GPU of its own"}};
    if (trial.observed.status == Status::kUnsupported) return void(declined_ = trial.observed.message);
    result_.details = trial.observed.details;
    if (trial.observed.status == Status::kError) return settle(Verdict::kError, trial.observed.message);
    ++result_.cases;
    const LossJudgement judgement = judged(trial);
    if (judgement.fails) return explain(trial, shrink_time);
    if (judgement.error * result_.tolerance >= result_.error * judgement.tolerance) {
      result_.error = judgement.error;
      result_.tolerance = judgement.tolerance;
    }
  }

  Result result() {
    if (is_open() && result_.cases == 0) settle(Verdict::kUnsupported, declined_);
    return result_;
  }

 private:
  void settle(Verdict verdict, const std::string& message) {
    result_.verdict = verdict;
    result_.message = message;
  }

  LossCase fitted(LossCase c) const {
    c.uneven_shards = c.uneven_shards && function_.is_ours();
    if (!function_.takes("label_smoothing")) c.label_smoothing = 0;
    return c;
  }

  // A wrong value is measured on the first case of a fixed seed that shows it.
  reports::Symptom symptom_of(const LossTrial& failed) {
    if (failed.observed.status != Status::kCompleted) return symptom_of_ending(failed.observed);
    for (int index = 0; index < 3; ++index) {
      const LossCase c = fitted(drawn(property_, kMeasuringSeed, index));
      if (c.shards > function_.most_ranks()) continue;
      const LossTrial fixed = function_.run(c);
      if (!fails_like(failed, fixed)) continue;
      const LossJudgement judgement = judged(fixed);
      if (judgement.expected.value_or(0) == 0) return {.kind = judgement.quantity};
      return {judgement.quantity, judgement.error / std::abs(*judgement.expected)};
    }
    return {.kind = judged(failed).quantity};
  }

  LossJudgement judged(const LossTrial& trial) const { return judge(trial, property_.aspect, function_.is_ours()); }

  bool fails_like(const LossTrial& first, const LossTrial& other) const {
    return other.observed.status == first.observed.status && judged(other).fails;
  }

  LossCase smallest(const LossTrial& first, Seconds time) {
    const auto deadline = std::chrono::steady_clock::now() + time;
    const auto fails = [&](const LossCase& c) {
      return std::chrono::steady_clock::now() < deadline && fails_like(first, function_.run(c));
    };
    LossCase best = first.c;
    while (first.observed.status != Status::kHung) {
      const std::vector<LossCase> cases = smaller_than(best);
      const auto found = std::ranges::find_if(cases, fails);
      if (found == cases.end()) break;
      best = *found;
    }
    return best;
  }

  void explain(const LossTrial& first, Seconds shrink_time) {
    const LossTrial fresh = function_.run(smallest(first, shrink_time), /*fresh=*/true);
    const bool confirmed = fails_like(first, fresh);
    const LossTrial& trial = confirmed ? fresh : first;
    const LossJudgement judgement = judged(trial);
    result_.details = trial.observed.details;
    result_.error = judgement.error;
    result_.tolerance = judgement.tolerance;
    result_.counterexample = {describe(trial.c), loss_case_to_json(trial.c), 0, judgement.expected, judgement.observed};
    if (!confirmed) return settle(Verdict::kError, judgement.message + kNotRepeated);
    const bool hung = trial.observed.status == Status::kHung;
    settle(hung ? Verdict::kHang : Verdict::kFail, judgement.message);
    result_.diagnosis = hung ? reports::Diagnosis{} : diagnose(function_, trial, property_.aspect);
    result_.symptom = symptom_of(trial);
    result_.script = function_.script(trial.c, judgement);
  }

  LossFunction& function_;
  const LossProperty& property_;
  Result result_;
  std::string declined_;
};

}  // namespace

Result check_loss(LossFunction& function, const LossProperty& property, const Settings& settings) {
  LossCheck check(function, property);
  int cases = settings.cases.value_or(kSizeCycle);
  if (property.is_large) cases = std::max(std::min(cases, 3), cases / kSizeCycle);
  for (int index = 0; index < cases && check.is_open(); ++index)
    check.try_case(drawn(property, settings.seed, index), settings.shrink_time);
  return check.result();
}

Result replay_loss(LossFunction& function, const LossProperty& property, const LossCase& c) {
  LossCheck check(function, property);
  if (check.is_open()) check.try_case(c, {});
  return check.result();
}

}  // namespace isoloss::conformance
