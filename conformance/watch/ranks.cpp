// What the ranks of a job must have in common, and what they must not.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>

#include "isoloss/conformance/watch/properties.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using reports::Result;

constexpr const char* kOneRank = "there is one rank";

bool differ(const FittedStep& step, std::vector<uint32_t> Update::* digests, size_t parameter) {
  return std::ranges::any_of(step.ranks, [&](const Update* rank) {
    return (rank->*digests).at(parameter) != (step.ranks.front()->*digests).at(parameter);
  });
}

bool has_digests(const FittedStep& step) {
  return std::ranges::all_of(step.ranks, [&](const Update* rank) {
    return rank->sizes == step.ranks.front()->sizes && !rank->weights_before.empty();
  });
}

bool is_everywhere(const FittedStep& step, const std::function<bool(const Update&)>& holds) {
  return std::ranges::all_of(step.ranks, [&](const Update* rank) { return holds(*rank); });
}

const char* why_alone(const Evidence& evidence) {
  return evidence.parts.is_split() ? "there is one replica" : kOneRank;
}

// The factor by which the step's whole gradient was last clipped, if that was seen.
double clipping_of(const Update& update) {
  double factor = NAN;
  for (const Event& event : update.events) factor = event.name == "clip" ? event.factor : factor;
  return factor;
}

std::optional<Result> clipped_apart(const Job& job) {
  for (const auto& [key, first] : job.first().updates) {
    for (const RankTrace* rank : job.ranks) {
      const double other = rank->updates.contains(key) ? clipping_of(rank->updates.at(key)) : NAN;
      if (!(std::abs((other / clipping_of(first)) - 1) > 1e-2)) continue;
      return failed(
          "gradient",
          fmt::format("step {}: rank 0 clipped its part of the gradient to {:.3g} of itself, and rank {} to {:.3g}",
                      first.step, clipping_of(first), rank->rank, other),
          {"norm-partial"});
    }
  }
  return std::nullopt;
}

// What became of the weights that all tensor peers had equal.
struct Copies {
  size_t parted = 0;  // after other gradients. Those that were all 0 do not count.
  const Update* first_parting = nullptr;
  bool is_any_left = true;  // that has been trained
};

// It stops at the first step that leaves no copy. The later layers' copies part a step after the earlier ones'.
Copies copies_of(const Job& peers) {
  Copies copies;
  const Update& start = peers.first().updates.begin()->second;
  for (const auto& [key, first] : peers.first().updates) {
    if (first.optimizer != start.optimizer) continue;
    FittedStep step;
    for (const RankTrace* peer : peers.ranks) {
      const auto update = peer->updates.find(key);
      if (update == peer->updates.end() || update->second.weights_before.size() != start.sizes.size()) return copies;
      step.ranks.push_back(&update->second);
    }
    size_t left = 0;
    for (size_t i = 0; i < first.sizes.size(); ++i) {
      if (first.weights_before[i] == 0 || differ(step, &Update::weights_before, i)) continue;
      if (!differ(step, &Update::weights_after, i)) {
        left += first.weights_after[i] != start.weights_before[i] ? 1 : 0;
      } else if (first.weights_before[i] > 1 && get_other_gradients(first, *step.ranks.back(), i)) {
        if (copies.parted++ == 0) copies.first_parting = &first;
      }
    }
    if (copies.parted > 0 && left == 0) return {copies.parted, copies.first_parting, false};
  }
  return copies;
}

}  // namespace

Result judge_model_parts(Evidence& evidence) {
  const ModelParts& parts = evidence.parts;
  if (!parts.is_split()) return declined("there are neither stages nor tensor ranks");
  const Copies copies = parts.tensor_ranks() > 1 ? copies_of(parts.peers().front()) : Copies{};
  // Shards may start equal too, as a few scales do at 1. So it is a fault only if no copy is left.
  if (!copies.is_any_left) {
    const Update& first = *copies.first_parting;
    return failed(
        "replicas",
        fmt::format("from step {} on, {} that all tensor ranks held whole got another gradient on each{}", first.step,
                    reports::counted(copies.parted, "weight"), called_at(first.passes.back().line)),
        {"replicated-gradient-partial"});
  }
  if (const auto finding = clipped_apart(parts.whole())) return *finding;
  const auto is_clipped = [](const FittedStep& step) { return clipping_of(*step.ranks.front()) < 1; };
  if (std::ranges::any_of(evidence.steps, is_clipped))
    return passed(evidence.steps.size(), "all parts were clipped alike");
  if (parts.tensor_ranks() == 1) return declined("no step was seen to be clipped");
  if (copies.parted > 0) {
    return declined(reports::counted(copies.parted, "weight") +
                    " started equal on the tensor ranks and parted, which is right for shards and wrong for copies");
  }
  return passed(1, "the tensor ranks' copies did not part");
}

// A parameter that differs from the start and gets a gradient of its own is no replica, but a shard or an expert.
Result judge_replica_weights(Evidence& evidence) {
  if (evidence.job.ranks.size() == 1) return declined(why_alone(evidence));
  size_t steps = 0;
  for (const FittedStep& step : evidence.steps) {
    if (!has_digests(step)) continue;
    const Update& first = *step.ranks.front();
    const std::string line = called_at(first.passes.back().line);
    const bool all_skip_alike =
        is_everywhere(step, [&](const Update& rank) { return rank.is_skipped == first.is_skipped; });
    size_t agreeing = 0;
    size_t parted = 0;
    size_t never_equal = 0;
    for (size_t i = 0; i < first.sizes.size(); ++i) {
      if (first.weights_after[i] == 0) continue;
      const bool is_own = i < step.unsynchronised.size() && step.unsynchronised[i];
      const bool has_cause =
          is_own || !all_skip_alike || !is_everywhere(step, [&](const Update& rank) { return rank.lr == first.lr; });
      if (!differ(step, &Update::weights_after, i)) {
        ++agreeing;
      } else if (!differ(step, &Update::weights_before, i)) {
        parted += has_cause ? 1 : 0;
      } else if (step.step() == 1 && step.is_fitted() && !is_own) {
        ++never_equal;
      }
    }
    if (parted > 0) {
      return failed(
          "replicas",
          fmt::format("step {}: {} of {} parameters were equal on all ranks before the step, and differ after it{}",
                      step.step(), parted, first.sizes.size(), line),
          {all_skip_alike ? "replicas-diverge" : "overflow-rank-local"});
    }
    if (never_equal > 0) {
      return failed("replicas",
                    fmt::format("{} of {} parameters get one gradient on all ranks, but start from different weights{}",
                                never_equal, first.sizes.size(), line),
                    {"replicas-diverge"});
    }
    steps += agreeing > 0 ? 1 : 0;
  }
  if (steps == 0) return declined("no two ranks hold the same whole parameter");
  return passed(steps, "the ranks hold the same weights");
}

// Ranks that draw from one pool share a sample now and then, so only most of every step counts.
Result judge_samples(Evidence& evidence) {
  if (evidence.job.ranks.size() == 1) return declined(why_alone(evidence));
  std::vector<std::pair<const FittedStep*, double>> shared;
  for (const FittedStep& step : evidence.steps) {
    std::set<uint32_t> all;
    size_t of_ranks = 0;
    size_t count = 0;
    for (const Update* rank : step.ranks) {
      std::set<uint32_t> own;
      for (const Pass& pass : rank->passes) {
        if (pass.losses.empty()) continue;
        own.insert(pass.losses.front().samples.begin(), pass.losses.front().samples.end());
        count += pass.losses.front().samples.size();
      }
      all.insert(own.begin(), own.end());
      of_ranks += own.size();
    }
    // Data that repeats within a rank says nothing, and neither do ranks that are no replicas.
    const bool are_replicas = has_digests(step) && std::ranges::count(step.unsynchronised, true) == 0;
    if (count == 0 || 4 * of_ranks < 3 * count || !are_replicas) continue;
    shared.emplace_back(&step, 1 - (static_cast<double>(all.size()) / static_cast<double>(of_ranks)));
  }
  if (shared.empty()) return declined("the samples could not be told apart");
  const auto is_repeated = [](const auto& step) { return step.second >= 0.25; };
  if (!std::ranges::all_of(shared, is_repeated)) return passed(shared.size(), "each rank has samples of its own");
  const FittedStep& step = *shared.front().first;
  return failed(
      "samples",
      fmt::format("step {}: {:.0f}% of the samples are copies of another rank's, and so it is on every step{}",
                  step.step(), 100 * shared.front().second, called_at(step.ranks.front()->passes.back().line)),
      {"samples-repeated"});
}

}  // namespace isoloss::conformance
