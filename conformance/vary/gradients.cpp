#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "isoloss/conformance/vary/comparison.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using reports::Result;

constexpr size_t kMostNamed = 4;
constexpr size_t kMostLayers = 200;

std::string name_of(const Update& update, size_t parameter) {
  const bool is_known = parameter < update.names.size() && !update.names[parameter].empty();
  return is_known ? update.names[parameter] : fmt::format("parameter {}", parameter + 1);
}

// Rounding follows the size of the parts, which may cancel in the sum.
double size_of_parts(const FittedStep& step) {
  double squares = 0;
  for (size_t rank = 0; rank < step.factors.size(); ++rank) {
    for (size_t i = 0; i < step.factors[rank].size(); ++i) {
      for (const float entry : step.ranks[rank]->passes[i].gradient.entries)
        squares += std::isnan(step.factors[rank][i]) ? 0 : std::pow(step.factors[rank][i] * entry, 2);
    }
  }
  return std::sqrt(squares);
}

std::string which_parameters(const Update& reference, const Distance& distance) {
  std::vector<std::string> names;
  for (size_t i = 0; i < distance.differs.size(); ++i) {
    if (distance.differs[i]) names.push_back("`" + name_of(reference, i) + "`");
  }
  // One that has no gradient in either run says nothing.
  const auto agree = std::ranges::count_if(distance.parameters, [](double each) { return each > 0 && each < 1e-4; });
  if (names.empty() || agree == 0 || 4 * names.size() > 3 * distance.differs.size()) return "";
  const size_t count = names.size();
  if (count > kMostNamed) names.resize(kMostNamed), names.push_back(reports::counted(count - kMostNamed, "other"));
  return fmt::format(", only in {}", reports::listed(names));
}

// Each layer's largest difference under each split.
std::vector<reports::LayerPoint> layer_points(const Comparison& comparison) {
  std::vector<reports::LayerPoint> points;
  std::map<std::pair<const SplitRun*, std::string>, size_t> places;
  for (const StepPair& pair : comparison.pairs) {
    const Distance distance = distance_of(pair, comparison.tolerance);
    for (size_t i = 0; i < distance.parameters.size(); ++i) {
      const std::string name = name_of(*pair.reference->ranks.front(), i);
      const auto [place, is_new] = places.try_emplace({pair.run, name.substr(0, name.rfind('.'))}, points.size());
      if (is_new) points.push_back({pair.run->split.text(), place->first.second});
      reports::LayerPoint& point = points[place->second];
      if (!(distance.parameters[i] <= point.difference)) point.difference = distance.parameters[i];
      point.holds = point.holds && !distance.differs[i];
    }
  }
  std::map<std::string, size_t> counts;
  std::erase_if(points, [&](const reports::LayerPoint& point) { return ++counts[point.split] > kMostLayers; });
  return points;
}

}  // namespace

// A small parameter can be wrong without moving the whole, so each is judged as well, with more room.
Distance distance_of(const StepPair& pair, double tolerance) {
  const bool is_finite =
      std::ranges::all_of(pair.step->ranks, [](const Update* rank) { return std::isfinite(rank->norm); });
  std::vector<double> apart;
  std::vector<double> sizes;
  double size = 0;
  Distance distance;
  size_t index = 0;
  for (const size_t count : pair.reference->ranks.front()->sizes) {
    const bool is_own = apart.size() < pair.step->unsynchronised.size() && pair.step->unsynchronised[apart.size()];
    apart.push_back(is_finite ? 0 : NAN), sizes.push_back(0);
    for (const size_t end = index + count; index < end && is_finite; ++index) {
      const double got = is_own ? pair.step->ranks.front()->gradient.entries[index] : pair.step->gradient.at(index);
      const double right = pair.reference->gradient.at(index);
      if (std::isnan(got) || std::isnan(right)) continue;
      apart.back() = std::hypot(apart.back(), got - right);
      sizes.back() = std::hypot(sizes.back(), right);
    }
    distance.whole = std::hypot(distance.whole, apart.back());
    size = std::hypot(size, sizes.back());
  }
  const double scale = std::max(size, std::min(size_of_parts(*pair.step), 100 * size));
  distance.holds = distance.whole <= tolerance * scale;
  distance.whole = distance.whole == 0 ? 0 : distance.whole / size;
  for (size_t i = 0; i < apart.size(); ++i) {
    distance.parameters.push_back(apart[i] == 0 ? 0 : apart[i] / std::max(sizes[i], tolerance * size));
    distance.differs.push_back(!(apart[i] <= tolerance * ((distance.holds ? 10 : 1) * sizes[i] + (scale / 10))));
  }
  distance.holds = distance.holds && std::ranges::count(distance.differs, true) == 0;
  return distance;
}

Result judge_split_gradients(Comparison& comparison) {
  Result result = passed(comparison.pairs.size(), "");
  const StepPair* shown = nullptr;
  for (const StepPair& pair : comparison.pairs) {
    const Distance distance = distance_of(pair, comparison.tolerance);
    result.error = std::max(result.error, distance.whole);
    const bool says_more = shown == nullptr || !std::isfinite(distance_of(*shown, comparison.tolerance).whole);
    if (!distance.holds && says_more) shown = &pair;
  }
  result.message = fmt::format("the gradients differ by at most {:.1e}, where {:.1e} is allowed", result.error,
                               comparison.tolerance);
  if (shown != nullptr) {
    const Distance distance = distance_of(*shown, comparison.tolerance);
    const Explanation explanation = explain_gradients(comparison);
    const std::string how = std::isfinite(distance.whole)
                                ? fmt::format("is {} off that under {}{}", reports::percent(distance.whole),
                                              comparison.runs.front().split.text(),
                                              which_parameters(*shown->reference->ranks.front(), distance))
                                : "is not finite";
    const std::string what =
        fmt::format("under {}, the gradient of step {} {}{}", shown->run->split.text(), shown->step->step(), how,
                    called_at(shown->step->ranks.front()->passes.back().line));
    if (explanation.is_measured || comparison.doubt.empty()) {
      result =
          failed("gradient", what + (explanation.words.empty() ? "" : "; " + explanation.words), explanation.faults);
      comparison.gradient_faults = explanation.faults;
    } else {
      result = {.message = fmt::format("{}; but {}", what, comparison.doubt)};
    }
    result.error = distance.whole;
  }
  result.tolerance = comparison.tolerance;
  result.layers = layer_points(comparison);
  return result;
}

}  // namespace isoloss::conformance
