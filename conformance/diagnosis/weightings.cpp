#include "isoloss/conformance/diagnosis/weightings.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>
#include <vector>

namespace isoloss::conformance {
namespace {

using P = const Place&;

constexpr Reach kLog = Reach::kLog;
constexpr Reach kUpdate = Reach::kUpdate;
constexpr Reach kAnywhere = Reach::kAnywhere;

constexpr double own_mean(P p) { return p.count == 0 ? 0 : p.weight / p.count; }
constexpr double own_rank_mean(P p) { return p.rank_count == 0 ? 0 : p.weight / p.rank_count; }
constexpr bool is_last(P p) { return p.index == p.length - 1; }
// A loader deals micro-batch k to rank k mod W.
constexpr bool is_leading(P p) { return (p.index * p.ranks) + p.rank < p.length; }

// A window goes through a schedule in the shortest equal parts, and each call divides all the gradient that is there.
double divisor_of_later_calls(P p) {
  int size = 2;
  while (size < p.length && p.length % size != 0) ++size;
  return std::pow(size, (p.length - 1 - p.index) / size);  // NOLINT(bugprone-integer-division): whole calls
}

const auto kOfAllTerms = std::to_array<Weighting>({
    {"mean-of-means", kAnywhere, [](P p) { return own_mean(p) / p.length / p.ranks; }},
    {"mean-of-means", kAnywhere, [](P p) { return p.round_count == 0 ? 0 : p.weight / p.round_count / p.length; }},
    {"mean-of-rank-means", kAnywhere, [](P p) { return own_rank_mean(p) / p.ranks; }},
    {"not-divided", kUpdate, [](P p) { return own_mean(p) / p.ranks; }},
    {"not-divided", kUpdate, own_mean},
    {"not-divided", kUpdate, [](P p) { return p.share * p.length; }},
    {"count-before-shift", kAnywhere,
     [](P p) { return p.is_second_term ? p.share : p.weight / (p.step_count + p.first_labels); }},
    {"divided-twice", kUpdate, [](P p) { return p.share / p.accumulation_steps; }},
    {"divided-twice", kUpdate, [](P p) { return p.share / p.length; }},
    {"divided-twice", kUpdate, [](P p) { return p.share / divisor_of_later_calls(p); }},
    {"world-factor", kAnywhere, [](P p) { return p.share / p.ranks; }},
    {"world-factor", kAnywhere, [](P p) { return p.share * p.ranks; }},
    {"short-window-divisor", kAnywhere, [](P p) { return p.share * p.length / p.accumulation_steps; }},
    {"samples-repeated", kUpdate, [](P p) { return p.rank == 0 ? own_rank_mean(p) : 0; }},
    {"samples-repeated", kUpdate, [](P p) { return is_leading(p) ? p.weight / p.leading_count : 0; }},
    {"aux-loss-scale", kAnywhere, [](P p) { return p.is_second_term ? p.weight / p.other_step_count : p.share; }},
    {"gradient-misrouted", kUpdate, [](P p) { return p.share * p.other_weight / p.weight; }},
    {"micro-batch-lost", kUpdate, [](P p) { return is_last(p) ? p.share : 0; }},
    {"micro-batch-lost", kUpdate, [](P p) { return p.index == 0 ? p.share : 0; }},
    {"micro-batch-lost", kUpdate, [](P p) { return is_last(p) && p.length > 1 ? 0 : p.share; }},
    {"micro-batch-lost", kUpdate, [](P p) { return p.index == 0 && p.length > 1 ? 0 : p.share; }},
    {"amp-scale-leak", kUpdate, [](P p) { return p.share / p.scale; }},
    {"amp-scale-leak", kUpdate, [](P p) { return p.share * p.scale; }},
    {"loss-summed", kLog, [](P p) { return p.share * p.length; }},
    {"loss-divided-twice", kLog, [](P p) { return p.share / p.length; }},
    {"loss-divided-twice", kLog, [](P p) { return p.share / p.accumulation_steps; }},
    {"loss-last-micro-batch", kLog, [](P p) { return is_last(p) ? own_mean(p) / p.ranks : 0; }},
    {"loss-last-micro-batch", kLog, [](P p) { return is_last(p) ? p.share : 0; }},
    {"loss-last-micro-batch", kLog, [](P p) { return is_last(p) ? p.share * p.length : 0; }},
    {"loss-rank-local", kLog, [](P p) { return p.rank == 0 ? p.share * p.ranks : 0; }},
    {"loss-rank-local", kLog, [](P p) { return p.rank == 0 ? p.share : 0; }},
    {"loss-rank-local", kLog, [](P p) { return p.rank == 0 ? own_rank_mean(p) : 0; }},
    {"loss-carries-amp-scale", kLog, [](P p) { return p.share * p.scale; }},
});

// A fault of normalisation that strikes only one of two terms upsets their balance.
std::vector<Weighting> with_those_of_one_term() {
  constexpr std::array<std::string_view, 5> kNormalising{"mean-of-means", "mean-of-rank-means", "not-divided",
                                                         "divided-twice", "world-factor"};
  std::vector<Weighting> weightings(kOfAllTerms.begin(), kOfAllTerms.end());
  for (const Weighting& whole : kOfAllTerms) {
    if (std::ranges::count(kNormalising, whole.fault) == 0) continue;
    for (const bool is_second : {false, true}) {
      const auto share = [&whole, is_second](P p) {
        return p.has_two_terms && p.is_second_term == is_second ? whole.share(p) : p.share;
      };
      weightings.push_back({"aux-loss-scale", kAnywhere, share});
    }
  }
  return weightings;
}

}  // namespace

std::span<const Weighting> all_weightings() {
  static const std::vector<Weighting> kWeightings = with_those_of_one_term();
  return kWeightings;
}

}  // namespace isoloss::conformance
