#include "isoloss/conformance/watch/rules.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <set>

namespace isoloss::conformance {
namespace {

using Vector = std::vector<double>;
using Count = std::function<double(const Share&)>;

double sum_over(const TermStep& step, const Count& count) {
  return std::transform_reduce(step.shares.begin(), step.shares.end(), 0.0, std::plus(), count);
}

// A count before the shift is too large by a whole number, of at most one for each row.
double first_labels(const TermStep& step) {
  const double rows =
      sum_over(step, [](const Share& share) { return share.loss.positions > share.loss.rows ? share.loss.rows : 0; });
  const double mass = sum_over(step, [](const Share& share) { return share.weight() * share.count; });
  const double excess = std::round((step.count() / mass) - step.count());
  return excess >= 0 && excess <= rows ? excess : rows;
}

std::vector<Place> places_of(const TermStep& step, int accumulation_steps, const Count& count) {
  const int ranks = static_cast<int>(step.fit->ranks.size());
  std::vector<Place> of_rank(ranks);
  for (const Share& share : step.shares) of_rank[share.rank].rank_count += count(share), ++of_rank[share.rank].length;
  const Place common{.step_count = sum_over(step, count),
                     .first_labels = first_labels(step),
                     .accumulation_steps = accumulation_steps,
                     .ranks = ranks};
  std::vector<Place> places;
  for (const Share& share : step.shares) {
    Place& place = places.emplace_back(common);
    place.share = 1 / common.step_count;
    place.count = count(share);
    place.rank_count = of_rank[share.rank].rank_count;
    place.index = of_rank[share.rank].index++;
    place.length = of_rank[share.rank].length;
    place.rank = share.rank;
    place.scale = share.pass->scale;
  }
  return places;
}

const Weighting& weighting_named(std::string_view fault) {
  return *std::ranges::find_if(all_weightings(), [&](const Weighting& each) { return fault == each.fault; });
}

WeightHypothesis composed(std::vector<std::string> faults, const std::vector<const Weighting*>& parts,
                          int accumulation_steps, const Count& count = &Share::count) {
  return {std::move(faults), [=](const TermStep& step) {
            Vector weights;
            for (Place& place : places_of(step, accumulation_steps, count)) {
              for (const Weighting* part : parts) place.share = part->share(place);
              weights.push_back(place.share);
            }
            return weights;
          }};
}

WeightHypothesis each_weighs(const std::function<double(const TermStep&, const Share&)>& weight,
                             std::vector<std::string> faults = {}) {
  return {std::move(faults), [=](const TermStep& step) {
            Vector weights;
            for (const Share& share : step.shares) weights.push_back(weight(step, share));
            return weights;
          }};
}

double rounded_count(double count, int digits) {
  const double unit = std::ldexp(1, std::max(0, std::ilogb(count) + 1 - digits));
  return std::nearbyint(count / unit) * unit;
}

// Wrong counts, which the cases of `check` meet in other forms.
std::vector<WeightHypothesis> miscounts() {
  const Count positions = [](const Share& share) { return share.loss.positions; };
  const Count with_first = [](const Share& share) { return share.count + share.loss.rows; };
  std::vector<WeightHypothesis> all{composed({"ignored-in-mean"}, {}, 1, positions)};
  for (const std::string fault : {"mean-of-means", "mean-of-rank-means"}) {
    all.push_back(composed({fault, "ignored-in-mean"}, {&weighting_named(fault)}, 1, positions));
    all.push_back(composed({fault, "count-before-shift"}, {&weighting_named(fault)}, 1, with_first));
  }
  for (const int digits : {8, 11}) {
    all.push_back(
        each_weighs([=](const TermStep& step, const Share&) { return 1 / rounded_count(step.count(), digits); },
                    {"count-rounded"}));
  }
  // Each micro-batch's count is summed over the ranks, but not over the window.
  all.push_back({{"mean-of-means"}, [](const TermStep& step) {
                   const std::vector<Place> places = places_of(step, 1, &Share::count);
                   std::map<int, double> counts;
                   for (const Place& place : places) counts[place.index] += place.count;
                   Vector weights;
                   for (const Place& place : places) weights.push_back(1 / (counts[place.index] * place.length));
                   return weights;
                 }});
  return all;
}

// The one factor by which the step's weights exceed the predicted ones, or NaN if there is none.
double scale_in(const TermStep& step, const Vector& predicted, double tolerance) {
  double observed_mass = 0;
  double predicted_mass = 0;
  for (size_t i = 0; i < predicted.size(); ++i) {
    if (step.shares[i].count == 0) continue;
    observed_mass += step.shares[i].weight() * step.shares[i].count;
    predicted_mass += predicted[i] * step.shares[i].count;
  }
  const double scale = observed_mass / predicted_mass;
  for (size_t i = 0; i < predicted.size(); ++i) {
    const double room = tolerance * (predicted[i] != 0 ? scale * predicted[i] : observed_mass / step.count());
    if (step.shares[i].count > 0 && !(std::abs(step.shares[i].weight() - (scale * predicted[i])) <= room)) return NAN;
  }
  return scale > 0 ? scale : NAN;
}

enum class Scale : uint8_t { kOne, kConstant, kFree };

// Gives the constant if the hypothesis holds on every step. A right rule gets twice the room of a fault, so that noise
// cannot turn one into the other.
std::optional<double> holds(const Steps& steps, const WeightHypothesis& hypothesis, Scale wanted,
                            bool allows_clipping) {
  std::optional<double> constant = wanted == Scale::kOne ? std::optional(1.0) : std::nullopt;
  for (const TermStep& step : steps) {
    const double tolerance = (hypothesis.faults.empty() ? 2 : 1) * step.tolerance;
    const double scale = scale_in(step, hypothesis.weights(step), tolerance);
    if (std::isnan(scale)) return std::nullopt;
    if (wanted == Scale::kFree || (allows_clipping && step.fit->may_be_clipped)) continue;
    if (std::abs((scale / constant.value_or(scale)) - 1) > tolerance) return std::nullopt;
    constant = constant.value_or(scale);
  }
  return constant.value_or(1);
}

// With one micro-batch on each rank, the two means of means are one. A window that is too long holds an earlier one's
// rest.
std::vector<std::string> named_for(const Steps& steps, std::vector<std::string> faults) {
  if (std::ranges::all_of(steps, [](const TermStep& step) { return step.length() == 1; }) &&
      steps.front().fit->ranks.size() > 1) {
    std::ranges::replace(faults, std::string("mean-of-means"), std::string("mean-of-rank-means"));
  }
  if (std::ranges::any_of(steps, [&](const TermStep& step) { return step.length() > steps.front().length(); })) {
    std::ranges::replace(faults, std::string("short-window-divisor"), std::string("short-window-dropped"));
  }
  return faults;
}

}  // namespace

bool is_of_weights(const Weighting& weighting) {
  const std::string_view fault = weighting.fault;
  return weighting.reach != Reach::kLog && fault != "samples-repeated";
}

double TermStep::count() const { return sum_over(*this, &Share::count); }

int TermStep::length() const { return static_cast<int>(std::ranges::count(shares, 0, &Share::rank)); }

std::vector<WeightHypothesis> hypotheses(const Steps& steps, const std::function<bool(const Weighting&)>& admits,
                                         size_t most_faults, bool averages_means) {
  std::vector<std::vector<const Weighting*>> combinations{{}};
  for (size_t done = 0; done < combinations.size() && combinations[done].size() < most_faults; ++done) {
    for (const Weighting& next : all_weightings()) {
      const std::string_view fault = next.fault;
      if (fault == "aux-loss-scale" || fault == "gradient-misrouted" || !admits(next)) continue;
      std::vector<const Weighting*> parts = combinations[done];
      if (!parts.empty() && (parts.back() >= &next || parts.back()->fault == fault)) continue;
      parts.push_back(&next);
      combinations.push_back(parts);
    }
  }
  std::vector<WeightHypothesis> all;
  for (std::vector<const Weighting*>& parts : combinations) {
    std::vector<std::string> faults;
    for (const Weighting* part : parts) faults.emplace_back(part->fault);
    if (averages_means) parts.insert(parts.begin(), &weighting_named("mean-of-means"));
    // A run's first window is a full one.
    all.push_back(composed(named_for(steps, faults), parts, steps.front().length()));
  }
  return all;
}

Ruling rule_of(const Steps& steps, Role role, const std::string& reduction) {
  std::vector<WeightHypothesis> wrong = hypotheses(steps, is_of_weights, 2, reduction == "batch-mean");
  const WeightHypothesis mean = wrong.front();
  wrong.erase(wrong.begin());
  const size_t catalogued = wrong.size();
  for (WeightHypothesis& each : miscounts()) wrong.push_back({named_for(steps, each.faults), each.weights});
  const WeightHypothesis sum = each_weighs([](const TermStep&, const Share&) { return 1; });
  const WeightHypothesis by_rows = each_weighs([](const TermStep& step, const Share&) {
    return 1 / sum_over(step, [](const Share& share) { return share.loss.rows; });
  });
  const bool is_plain = reduction == "sum" || reduction == "constant";
  const std::string name = reduction.empty() || is_plain ? "token-mean" : reduction;

  Ruling ruling;
  bool allows_clipping = false;
  const auto follows = [&](const WeightHypothesis& hypothesis, Scale scale, const std::string& rule = "") {
    const std::optional<double> constant = holds(steps, hypothesis, scale, allows_clipping);
    const bool is_unseen =
        allows_clipping && std::ranges::all_of(steps, [](const TermStep& step) { return step.fit->may_be_clipped; });
    if (constant) ruling = {rule, hypothesis.faults, *constant, is_unseen, hypothesis};
    return constant.has_value();
  };
  const auto has_fault = [&](Scale scale, size_t count) {
    return std::any_of(wrong.data(), wrong.data() + count,
                       [&](const WeightHypothesis& each) { return follows(each, scale); });
  };
  for (const bool second_try : {false, true}) {
    allows_clipping = second_try;
    if (is_plain ? follows(sum, reduction == "sum" ? Scale::kOne : Scale::kConstant, reduction)
                 : follows(mean, Scale::kOne, name))
      return ruling;
    if (role != Role::kAlone && follows(mean, Scale::kConstant, name) && (role == Role::kSecond || ruling.scale < 1))
      return ruling;
    if (has_fault(Scale::kOne, catalogued)) return ruling;
    if (reduction.empty() &&
        (follows(sum, Scale::kOne, "sum") || follows(mean, Scale::kConstant, name) ||
         follows(sum, Scale::kConstant, "constant") || follows(by_rows, Scale::kConstant, "constant"))) {
      return ruling;
    }
    if (has_fault(Scale::kOne, wrong.size())) return ruling;
  }
  // Whatever the size of the gradient, its micro-batches may be weighted wrongly among themselves.
  if (holds(steps, mean, Scale::kConstant, true) ||
      !(has_fault(Scale::kConstant, wrong.size()) ||
        (!holds(steps, mean, Scale::kFree, true) && has_fault(Scale::kFree, wrong.size())))) {
    return {};
  }
  return ruling;
}

}  // namespace isoloss::conformance
