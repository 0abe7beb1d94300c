#include "isoloss/conformance/vary/comparison.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using reports::Result;
using reports::Verdict;

// docs/vary.md has the reasons for these.
constexpr double kFp32Floor = 2e-4;
constexpr double kHalfFloor = 5e-2;
constexpr double kMargin = 10;
constexpr double kCeiling = 0.1;

std::vector<StepPair> pairs_of(const SplitRun& run, const SplitRun& reference) {
  std::vector<StepPair> pairs;
  for (const FittedStep& step : run.steps) {
    for (const FittedStep& other : reference.steps) {
      const Update& own = *step.ranks.front();
      const Update& theirs = *other.ranks.front();
      if (own.step == theirs.step && own.optimizer == theirs.optimizer && !own.is_skipped && !theirs.is_skipped &&
          start_alike(step, other)) {
        pairs.push_back({&run, &step, &other});
      }
    }
  }
  return pairs;
}

// From the dtype and from the two equal runs. Gives what is wrong with those, if anything.
std::string settle_tolerance(Comparison& comparison) {
  const SplitRun& reference = comparison.runs.front();
  const std::vector<Forward>& forwards = reference.job.first().forwards;
  const bool is_16_bit = std::ranges::any_of(forwards, &Forward::is_16_bit) ||
                         reference.steps.front().ranks.front()->passes.front().is_gradient_16_bit;
  comparison.tolerance = is_16_bit ? kHalfFloor : kFp32Floor;
  bool has_gradient = false;
  for (const StepPair& pair : pairs_of(comparison.runs[1], reference)) {
    if (!std::isfinite(pair.reference->ranks.front()->norm)) return "its gradient is not finite without any split";
    has_gradient |= std::ranges::any_of(pair.reference->gradient, [](double entry) { return std::abs(entry) > 0; });
    const double noise = distance_of(pair, comparison.tolerance).whole;
    if (!(kMargin * noise <= kCeiling))
      return fmt::format("two equal runs give gradients that differ by {}, so it is not deterministic",
                         reports::percent(noise, 2));
    comparison.tolerance = std::max(comparison.tolerance, kMargin * noise);
  }
  return has_gradient ? "" : "the optimizer's gradient could not be read, or is 0";
}

Result judge_runs(Comparison& comparison) {
  std::vector<SplitRun>& runs = comparison.runs;
  std::vector<std::string> compared;
  std::optional<Result> error;
  for (size_t i = 0; i < runs.size(); ++i) {
    SplitRun& run = runs[i];
    if (run.problem.empty()) run.steps = fit_steps(run.job), run.problem = why_incomparable(comparison, run);
    if (run.problem.empty() && i == 1) run.problem = settle_tolerance(comparison);
    const std::vector<StepPair> pairs = run.problem.empty() ? pairs_of(run, runs.front()) : std::vector<StepPair>();
    if (run.problem.empty() && pairs.empty()) run.problem = "each of its steps was skipped for an overflow";
    if (!run.problem.empty()) {
      const std::string which = fmt::format("under {}{}, ", run.split.text(), i == 1 ? ", run a second time" : "");
      if (!error) error = {.message = which + run.problem, .details = run.details};
      if (i < 2) break;
      continue;
    }
    const std::vector<Forward>& forwards = run.job.first().forwards;
    if (forwards.empty()) comparison.doubt = "no module was seen to get the samples, so they may differ";
    if (std::ranges::any_of(forwards, &Forward::draws)) {
      comparison.doubt = "the model or the loss draws random numbers, which may differ with the split; switch that off";
    }
    if (i > 1) std::ranges::copy(pairs, std::back_inserter(comparison.pairs)), compared.push_back(run.split.text());
  }
  return error.value_or(passed(
      compared.size(), fmt::format("compared {} with {}", reports::listed(compared), runs.front().split.text())));
}

Result judge_rates(Comparison& comparison) {
  const auto differs = [](const StepPair& pair) {
    const double right = pair.reference->ranks.front()->lr;
    return !(std::abs(pair.step->ranks.front()->lr - right) <= 1e-6 * std::abs(right));
  };
  const auto wrong = std::ranges::find_if(comparison.pairs, differs);
  if (wrong == comparison.pairs.end()) return passed(comparison.pairs.size(), "the learning rate is the same");
  const auto advances = [](const FittedStep& step) {
    return std::ranges::count_if(step.ranks.front()->events,
                                 [](const Event& each) { return each.name.starts_with("schedule"); });
  };
  // A rate that is wrong from the start, with no schedule behind it, was scaled by hand.
  std::vector<std::string> faults;
  if (wrong->step->step() > 1 || advances(*wrong->step) > advances(*wrong->reference))
    faults = {wrong->run->split.world > 1 ? "schedule-per-rank" : "schedule-per-micro-batch"};
  const double rate = wrong->step->ranks.front()->lr;
  const double right = wrong->reference->ranks.front()->lr;
  Result result = failed(
      "schedule",
      fmt::format("under {}, step {} has the learning rate {:.6g}, and under {} it has {:.6g}",
                  wrong->run->split.text(), wrong->step->step(), rate, comparison.runs.front().split.text(), right),
      faults);
  return result;
}

constexpr auto kProperties = std::to_array<VaryProperty>({
    {"vary/run", "each split ran, from the same weights and on the same samples", judge_runs},
    {"vary/gradient", "the gradient before clipping does not depend on the split", judge_split_gradients},
    {"vary/learning-rate", "the learning rate does not depend on the split", judge_rates},
    {"vary/logged-loss", "the logged loss does not depend on the split", judge_split_logs},
});

}  // namespace

std::span<const VaryProperty> vary_properties() { return kProperties; }

std::vector<Result> judge_splits(Comparison& comparison) {
  std::vector<Result> results;
  for (const VaryProperty& property : kProperties) {
    const bool has_pairs = results.empty() || !comparison.pairs.empty();
    Result& result =
        results.emplace_back(has_pairs ? property.judge(comparison) : declined("no split could be compared"));
    result.property = property.name;
    // What held under some splits has not been shown for the others.
    if (result.verdict == Verdict::kPass && results.front().verdict != Verdict::kPass) {
      result.verdict = Verdict::kUnsupported;
      result.message = "not every split could be compared; under the others, " + result.message;
    }
  }
  return results;
}

}  // namespace isoloss::conformance
