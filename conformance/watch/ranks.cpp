// What the ranks of a data-parallel job must have in common, and what they must not.
#include <fmt/format.h>

#include <algorithm>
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

}  // namespace

// A parameter that differs from the start and gets a gradient of its own is no replica, but a shard or an expert.
Result judge_replica_weights(Evidence& evidence) {
  if (evidence.job.ranks.size() == 1) return declined(kOneRank);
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
  if (evidence.job.ranks.size() == 1) return declined(kOneRank);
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
