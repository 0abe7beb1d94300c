// Compares each series of logged numbers with the reference's. One that differs fails only if it is, in the reference,
// the value that `backward` was called on, or a fixed multiple of that. So a running average never does.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "isoloss/conformance/vary/comparison.h"

namespace isoloss::conformance {
namespace {

using reports::Result;
using Series = std::vector<const Logged*>;

struct Point {
  const StepPair* pair;
  const Logged* log;
  const Logged* right;
};

// What the step trained on: on all ranks or on the first, and in all micro-batches or in the last.
double trained_loss(const FittedStep& step, bool is_first_rank = false, bool is_last_pass = false) {
  double sum = step.is_fitted() ? 0 : NAN;
  for (size_t rank = 0; rank < step.factors.size() && (rank == 0 || !is_first_rank); ++rank) {
    const std::vector<Pass>& passes = step.ranks[rank]->passes;
    for (size_t i = is_last_pass ? passes.size() - 1 : 0; i < passes.size(); ++i)
      sum += std::isnan(step.factors[rank][i]) ? 0 : passes[i].total * step.factors[rank][i];
  }
  return is_first_rank ? sum * static_cast<double>(step.ranks.size()) : sum;
}

// The n-th value of a series is that of step n, whether it is logged before the optimizer's step or after it.
std::vector<Point> points_of(const Comparison& comparison, const Series& reference) {
  const auto is_for_each_step = [&](const Series& series) {
    const auto step_of = [&](size_t i) { return series[i]->step - static_cast<int>(i); };
    return std::cmp_greater_equal(series.size(), std::min(2, comparison.runs.front().job.first().steps)) &&
           step_of(0) <= 1 && step_of(0) == reference.front()->step && step_of(series.size() - 1) == step_of(0);
  };
  std::vector<Point> points;
  for (const StepPair& pair : comparison.pairs) {
    const auto index = static_cast<size_t>(pair.step->step() - 1);
    for (const Series& series : series_of(pair.run->job)) {
      const Logged& log = *series.front();
      const Logged& right = *reference.front();
      if (std::tie(log.source, log.name, log.line) == std::tie(right.source, right.name, right.line) &&
          is_for_each_step(series) && is_for_each_step(reference) &&
          index < std::min(series.size(), reference.size())) {
        points.push_back({&pair, series[index], reference[index]});
      }
    }
  }
  return points;
}

class Judge {
 public:
  explicit Judge(const Comparison& comparison) : comparison_(comparison) {}

  // Whether the log is so many times the reference's.
  bool is(const Point& point, double times) const {
    const double due = times * point.right->value;
    const double rounding = 0.501 * (point.log->resolution + (std::abs(times) * point.right->resolution));
    const double size = std::max(std::abs(due), std::abs(times));
    return std::abs(point.log->value - due) <= rounding + (comparison_.tolerance / 4 * size);
  }

  bool is_the_loss(const std::vector<Point>& points) const {
    const Point& first = points.front();
    const auto in_reference = [&](const Point& point) {
      const double times = trained_loss(*point.pair->reference) / trained_loss(*first.pair->reference);
      return is({point.pair, point.right, first.right}, times);
    };
    return std::ranges::all_of(points, in_reference);
  }

  std::vector<std::string> faults_of(const std::vector<Point>& points) const {
    const auto explains = [&](bool is_first_rank, bool is_last, int by_accum, int by_world) {
      return std::ranges::all_of(points, [&](const Point& point) {
        const Split& split = point.pair->run->split;
        return is(point, trained_loss(*point.pair->step, is_first_rank, is_last) /
                             trained_loss(*point.pair->reference) * std::pow(split.accum, by_accum) *
                             std::pow(split.world, by_world));
      });
    };
    if (explains(false, false, 0, 0)) return comparison_.gradient_faults;
    if (explains(false, false, 0, 1) || explains(false, false, 0, -1)) return {"world-factor"};
    for (const bool is_first : {false, true}) {
      std::vector<std::string> faults;
      if (explains(is_first, true, 1, 0) || explains(is_first, true, 0, 0)) faults = {"loss-last-micro-batch"};
      if (explains(is_first, false, 1, 0)) faults = {"loss-summed"};
      if (explains(is_first, false, -1, 0)) faults = {"loss-divided-twice"};
      if (is_first && (!faults.empty() || explains(true, false, 0, 0) || explains(true, false, 0, -1)))
        faults.emplace_back("loss-rank-local");
      if (!faults.empty()) return faults;
    }
    return {};
  }

 private:
  const Comparison& comparison_;
};

}  // namespace

Result judge_split_logs(Comparison& comparison) {
  const Judge judge(comparison);
  Result result =
      declined("no number with `loss` in its name was logged once a step under every split, bar running averages");
  std::set<const SplitRun*> all;
  for (const StepPair& pair : comparison.pairs) all.insert(pair.run);
  for (const Series& series : series_of(comparison.runs.front().job)) {
    std::vector<Point> points = points_of(comparison, series);
    std::set<const SplitRun*> runs;
    for (const Point& point : points) runs.insert(point.pair->run);
    const auto is_wrong = [&](const Point& point) { return !judge.is(point, 1); };
    if (std::ranges::none_of(points, is_wrong)) {
      if (runs == all && result.verdict != reports::Verdict::kPass)
        result = passed(points.size(), name_of(*series.front()) + " is the same");
      continue;
    }
    const Point first = *std::ranges::find_if(points, is_wrong);
    if (!judge.is_the_loss(points)) continue;
    std::erase_if(points, [](const Point& point) { return !point.pair->step->is_fitted(); });
    const std::vector<std::string> faults = points.empty() ? comparison.gradient_faults : judge.faults_of(points);
    if (faults.empty() && !comparison.doubt.empty()) return declined("it differs, but " + comparison.doubt);
    result = failed("loss",
                    fmt::format("under {}, {} is {:.7g} at step {}, and under {} it is {:.7g}",
                                first.pair->run->split.text(), name_of(*first.log), first.log->value,
                                first.pair->step->step(), comparison.runs.front().split.text(), first.right->value),
                    faults);
    return result;
  }
  return result;
}

}  // namespace isoloss::conformance
