#include "isoloss/conformance/diagnosis/weightings.h"

#include <array>

namespace isoloss::conformance {
namespace {

using P = const Place&;

constexpr Reach kLog = Reach::kLog;
constexpr Reach kUpdate = Reach::kUpdate;
constexpr Reach kAnywhere = Reach::kAnywhere;

constexpr double own_mean(P p) { return p.count == 0 ? 0 : p.weight / p.count; }
constexpr double own_rank_mean(P p) { return p.rank_count == 0 ? 0 : p.weight / p.rank_count; }
constexpr bool is_last(P p) { return p.index == p.length - 1; }
constexpr double second_times(P p, double factor) { return p.is_second_term ? p.share * factor : p.share; }

constexpr auto kWeightings = std::to_array<Weighting>({
    {"mean-of-means", kAnywhere, [](P p) { return own_mean(p) / p.length / p.ranks; }},
    {"mean-of-rank-means", kAnywhere, [](P p) { return own_rank_mean(p) / p.ranks; }},
    {"not-divided", kUpdate, [](P p) { return own_mean(p) / p.ranks; }},
    {"not-divided", kUpdate, own_mean},
    {"not-divided", kUpdate, [](P p) { return p.share * p.length; }},
    {"count-before-shift", kAnywhere,
     [](P p) { return p.is_second_term ? p.share : p.weight / (p.step_count + p.first_labels); }},
    {"divided-twice", kUpdate, [](P p) { return p.share / p.accumulation_steps; }},
    {"divided-twice", kUpdate, [](P p) { return p.share / p.length; }},
    {"world-factor", kAnywhere, [](P p) { return p.share / p.ranks; }},
    {"world-factor", kAnywhere, [](P p) { return p.share * p.ranks; }},
    {"short-window-divisor", kAnywhere, [](P p) { return p.share * p.length / p.accumulation_steps; }},
    {"aux-loss-scale", kUpdate, [](P p) { return second_times(p, p.length); }},
    {"aux-loss-scale", kUpdate, [](P p) { return second_times(p, 1.0 / p.length); }},
    {"aux-loss-scale", kUpdate, [](P p) { return second_times(p, p.ranks); }},
    {"aux-loss-scale", kUpdate, [](P p) { return second_times(p, 1.0 / p.ranks); }},
    {"aux-loss-scale", kAnywhere, [](P p) { return p.is_second_term ? own_mean(p) / p.length / p.ranks : p.share; }},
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
    {"loss-rank-local", kLog, [](P p) { return p.rank == 0 ? p.share * p.ranks : 0; }},
    {"loss-rank-local", kLog, [](P p) { return p.rank == 0 ? p.share : 0; }},
    {"loss-rank-local", kLog, [](P p) { return p.rank == 0 ? own_rank_mean(p) : 0; }},
    {"loss-carries-amp-scale", kLog, [](P p) { return p.share * p.scale; }},
});

}  // namespace

std::span<const Weighting> all_weightings() { return kWeightings; }

}  // namespace isoloss::conformance
