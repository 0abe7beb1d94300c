// Places each series of logged numbers: it is the step's loss, or a known wrong value, or neither.
//
// A script logs many things under the name of a loss. So a series is wrong only if one wrong value matches all of it to
// its printed digits, on steps where the right one does not, and so closely that chance is no explanation.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <regex>
#include <utility>

#include "isoloss/conformance/watch/properties.h"
#include "isoloss/conformance/watch/sorting.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using reports::Result;

constexpr double kMostChance = 1e-4;

// Which of a micro-batch's summed losses a log is made of.
enum Form : uint8_t { kLabelsAlone, kSmoothed, kAllTerms };

// What a hypothesis says that each step's log would be.
struct Prediction {
  std::vector<std::string> faults;
  Form form;
  std::map<int, double> values;
};

struct Point {
  const Logged* log;
  int step;
  double predicted;
  double tolerance;

  bool holds() const { return std::abs(log->value - predicted) <= tolerance; }
};

double sum_of(const Share& share, Form form) {
  if (form != kAllTerms) return form == kLabelsAlone ? share.loss.loss_sum : share.loss.own_sum;
  const double whole = share.pass->total * share.count / share.loss.mass;
  return whole > 0.6 * share.loss.own_sum && whole < 1.9 * share.loss.own_sum ? whole : NAN;
}

void add_predictions(const Steps& steps, const WeightHypothesis& hypothesis, std::vector<Prediction>& all) {
  std::vector<Prediction> forms;
  for (const Form form : {kLabelsAlone, kSmoothed, kAllTerms}) forms.push_back({hypothesis.faults, form});
  for (const TermStep& step : steps) {
    const std::vector<double> weights = hypothesis.weights(step);
    for (Prediction& prediction : forms) {
      double value = 0;
      for (size_t i = 0; i < weights.size(); ++i)
        value += step.shares[i].count > 0 ? weights[i] * sum_of(step.shares[i], prediction.form) : 0;
      if (std::isfinite(value)) prediction.values.emplace(step.fit->step(), value);
    }
  }
  std::ranges::move(forms, std::back_inserter(all));
}

// The right ones come first, and the plain mean over targets, in each form, before all.
std::vector<Prediction> predictions(const Evidence& evidence) {
  const Steps& steps = evidence.main_term;
  std::vector<Prediction> all;
  const auto over_targets = [](const TermStep& step) {
    double targets = 0;
    for (const Share& share : step.shares) targets += share.loss.targets;
    return std::vector<double>(step.shares.size(), 1 / targets);
  };
  add_predictions(steps, {{}, over_targets}, all);
  const auto is_of_log = [](const Weighting& weighting) { return weighting.reach != Reach::kUpdate; };
  // A sum that the log was not divided for comes before the world size, which may be the same number.
  std::vector<WeightHypothesis> known = hypotheses(steps, is_of_log, 3, evidence.reduction == "batch-mean");
  sort_stably(known, [](const WeightHypothesis& each) {
    return (2 * each.faults.size()) + std::ranges::count(each.faults, "world-factor");
  });
  const auto as_trained = [](const TermStep& step) {
    std::vector<double> weights;
    std::ranges::transform(step.shares, std::back_inserter(weights), &Share::weight);
    return weights;
  };
  const Ruling& ruling = evidence.ruling;
  if (ruling.is_right() || !ruling.faults.empty())
    known.insert(known.begin() + 1, {{ruling.faults, as_trained}, ruling.hypothesis});
  for (const WeightHypothesis& hypothesis : known) add_predictions(steps, hypothesis, all);
  return all;
}

class Series {
 public:
  Series(std::vector<const Logged*> logs, const Evidence& evidence)
      : logs_(std::move(logs)), are_weights_wrong_(!evidence.ruling.faults.empty()) {
    for (const TermStep& step : evidence.main_term) {
      double error = 0;
      for (const Share& share : step.shares) {
        error += share.count > 0 ? (share.loss.loss_error / share.count / share.loss.loss_sum * share.loss.targets) : 0;
        error = std::max(error, share.loss.is_16_bit || share.pass->is_total_16_bit ? 0x1p-6 : 0);
        if (share.count == 0) empty_steps_[step.fit->step()] = true;
      }
      errors_[step.fit->step()] = 3e-6 + error;
    }
  }

  // A log may come before its step's end, or one step late. It may be the mean since the log before it.
  std::vector<Point> points(const Prediction& prediction, int offset, bool is_mean) const {
    std::vector<Point> points;
    int last = 0;
    for (const Logged* log : logs_) {
      const int step = log->step + offset;
      const int first = is_mean ? std::exchange(last, step) + 1 : step;
      double sum = first <= step ? 0 : NAN;
      for (int each = first; each <= step && !std::isnan(sum); ++each)
        sum += prediction.values.contains(each) ? prediction.values.at(each) : NAN;
      if (std::isnan(sum) || (std::isnan(log->value) && empty_steps_.contains(step))) continue;
      const double value = sum / (step - first + 1);
      points.push_back({log, step, value, (0.501 * log->resolution) + (errors_.at(step) * std::abs(value))});
    }
    return points;
  }

  std::optional<Result> judge(const std::vector<Prediction>& predictions) const {
    for (const Prediction& prediction : predictions) {
      for (const bool is_mean : {false, true}) {
        // Of any other logger, a mean over steps may be a running average.
        if (is_mean && !prediction.faults.empty() && logs_.front()->source != "Trainer") continue;
        for (const int offset : {0, 1, -1}) {
          const std::vector<Point> seen = points(prediction, offset, is_mean);
          if (seen.size() < 2 || !std::ranges::all_of(seen, &Point::holds)) continue;
          if (auto result = verdict(prediction, seen, points(predictions[prediction.form], offset, is_mean), offset))
            return result;
        }
      }
    }
    return std::nullopt;
  }

 private:
  std::string name() const { return name_of(*logs_.front()); }

  std::optional<Result> verdict(const Prediction& prediction, const std::vector<Point>& seen, std::vector<Point> right,
                                int offset) const {
    if (prediction.faults.empty()) right = seen;
    double chance = 1;
    std::vector<const Point*> wrong;
    for (const Point& point : right) {
      if (point.holds()) continue;
      wrong.push_back(&point);
      chance *= point.tolerance / std::abs(point.log->value - point.predicted);
    }
    const auto nan = std::ranges::find_if(
        logs_, [&](const Logged* log) { return std::isnan(log->value) && empty_steps_.contains(log->step + offset); });
    std::vector<std::string> faults = prediction.faults;
    if (!faults.empty() && (wrong.size() < 2 || !(chance <= kMostChance))) return std::nullopt;
    if (nan != logs_.end()) faults.emplace_back("empty-batch-nan");
    Result result = passed(seen.size(), name() + " is the step's loss");
    // The other terms are known only as a part of what `backward` was given. With wrong weights, their right share is
    // not.
    const bool is_right_known = wrong.empty() || prediction.form != kAllTerms || !are_weights_wrong_;
    if (!wrong.empty()) {
      const Point& first = *wrong.front();
      const std::string beside = is_right_known ? fmt::format("where the step's loss is {:.7g}", first.predicted)
                                                : "which adds up the loss terms with their wrong weights";
      result = failed("loss", fmt::format("step {}: {} is {:.7g}, {}", first.step, name(), first.log->value, beside),
                      faults);
    } else if (nan != logs_.end()) {
      result = failed(
          "loss", fmt::format("step {}: {} is nan, since a micro-batch has no target", (*nan)->step + offset, name()),
          faults);
    }
    result.cases = static_cast<int>(seen.size());
    if (!is_right_known) return result;
    for (const Point& point : right)
      result.points.push_back({point.step, 0, point.predicted, point.log->value, point.holds()});
    return result;
  }

  std::vector<const Logged*> logs_;
  bool are_weights_wrong_;
  std::map<int, double> errors_;  // of each step's true loss, relative
  std::map<int, bool> empty_steps_;
};

}  // namespace

// They are the first rank's that logs. A series with several values in a step is about micro-batches.
std::vector<std::vector<const Logged*>> series_of(const Job& job) {
  static const std::regex kSomethingElse("val|test|micro|local|last|scaled|sum|rank|aux|best", std::regex::icase);
  const auto rank = std::ranges::find_if(job.ranks, [](const RankTrace* each) { return !each->logs.empty(); });
  if (rank == job.ranks.end()) return {};
  std::map<std::string, std::vector<const Logged*>> by_key;
  for (const Logged& log : (*rank)->logs) {
    std::vector<const Logged*>& logs = by_key[log.source + "\n" + log.name + "\n" + log.line];
    const bool is_repeat = !logs.empty() && logs.back()->step == log.step && logs.back()->value == log.value;
    if (!is_repeat && !std::regex_search(log.name.substr(0, 100), kSomethingElse)) logs.push_back(&log);
  }
  std::vector<std::vector<const Logged*>> all;
  for (auto& [key, logs] : by_key) {
    if (!logs.empty() && std::ranges::adjacent_find(logs, {}, &Logged::step) == logs.end())
      all.push_back(std::move(logs));
  }
  // The one with the most digits speaks for the rest.
  sort_stably(all, [](const auto& logs) { return logs.front()->resolution; });
  return all;
}

std::string name_of(const Logged& log) {
  return fmt::format("`{}` ({}{}{})", log.name, log.source, log.line.empty() ? "" : ", ", log.line);
}

Result judge_logged_loss(Evidence& evidence) {
  if (evidence.main_term.empty())
    return declined("the true loss is unknown, since the token weights could not be read");
  const std::vector<std::vector<const Logged*>> all = series_of(evidence.job);
  if (all.empty()) return declined("no number with `loss` in its name was logged once a step");
  const std::vector<Prediction> known = predictions(evidence);
  std::optional<Result> right;
  for (const std::vector<const Logged*>& logs : all) {
    const std::optional<Result> result = Series(logs, evidence).judge(known);
    if (result && reports::is_finding(result->verdict)) return *result;
    right = right ? right : result;
  }
  return right.value_or(
      declined("no logged number is a step's loss or a known wrong one on two steps; it may be a running average"));
}

}  // namespace isoloss::conformance
