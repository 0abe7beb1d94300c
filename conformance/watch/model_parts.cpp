#include "isoloss/conformance/watch/model_parts.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>

namespace isoloss::conformance {
namespace {

// Relative. Two runs of one computation stay below the first, and unrelated gradients above the second.
constexpr double kSame = 1e-3;
constexpr double kUnrelated = 0.3;

// Over the entries that both have. NaN if there are none, or all are 0.
double distance_between(std::span<const float> a, std::span<const float> b) {
  double apart = 0;
  double squares = 0;
  for (size_t i = 0; i < a.size() && a.size() == b.size(); ++i) {
    if (std::isnan(a[i] - b[i])) continue;
    apart += std::pow(a[i] - b[i], 2);
    squares += std::max(std::pow(a[i], 2), std::pow(b[i], 2));
  }
  return std::sqrt(apart / squares);
}

std::span<const float> part_of(const Sketch& sketch, const Update& update, size_t parameter) {
  if (sketch.entries.empty()) return {};
  const size_t begin = std::reduce(update.sizes.data(), update.sizes.data() + parameter);
  return std::span(sketch.entries).subspan(begin, update.sizes[parameter]);
}

const std::vector<Pass>& first_window(const RankTrace& rank) { return rank.updates.begin()->second.passes; }

bool is_earlier_stage(const RankTrace& rank) {
  return std::ranges::all_of(first_window(rank), [](const Pass& p) { return p.losses.empty() && std::isnan(p.total); });
}

bool has_same_loss(const Pass& a, const Pass& b) {
  const auto is_same = [&](const TokenLoss& x, const TokenLoss& y) {
    return x.targets == y.targets && x.label_digest == y.label_digest &&
           (std::isfinite(a.total) || x.samples == y.samples);
  };
  return !(std::abs(a.total - b.total) > 1e-6 * std::abs(a.total)) && std::ranges::equal(a.losses, b.losses, is_same);
}

bool are_peers(const RankTrace& a, const RankTrace& b) {
  const auto shows_parts = [](const Pass& x, const Pass& y) {
    const bool has_loss = !x.losses.empty() || std::abs(x.total) > 0;
    return has_loss && !x.gradient.entries.empty() && !y.gradient.entries.empty() &&
           (x.gradient.entries.size() != y.gradient.entries.size() ||
            distance_between(x.gradient.entries, y.gradient.entries) > kUnrelated);
  };
  return std::ranges::equal(first_window(a), first_window(b), has_same_loss) &&
         !std::ranges::equal(first_window(a), first_window(b), std::not_fn(shows_parts));
}

// Whether the peers' optimizers got one gradient for this parameter, which each peer's passes have only a part of.
bool is_summed(const Update& first, const Update& peer, size_t parameter) {
  const auto distance = [&](const Sketch& a, const Sketch& b) {
    return distance_between(part_of(a, first, parameter), part_of(b, peer, parameter));
  };
  const auto differ = [&](const Pass& a, const Pass& b) { return distance(a.gradient, b.gradient) > kUnrelated; };
  return distance(first.gradient, peer.gradient) < kSame &&
         !std::ranges::equal(first.passes, peer.passes, std::not_fn(differ));
}

void add_peer(Update& joined, const Update& first, const Update& peer) {
  if (peer.passes.size() != first.passes.size() || peer.sizes.size() != first.sizes.size()) return;
  for (size_t parameter = 0, begin = 0; parameter < first.sizes.size(); begin += first.sizes[parameter++]) {
    if (!is_summed(first, peer, parameter)) continue;
    for (size_t i = 0; i < first.passes.size(); ++i) {
      const std::span<const float> part = part_of(peer.passes[i].gradient, peer, parameter);
      std::vector<float>& sum = joined.passes[i].gradient.entries;
      for (size_t k = 0; k < part.size() && !sum.empty(); ++k) sum[begin + k] += part[k];
    }
  }
  for (size_t i = 0; i < first.passes.size(); ++i) {
    std::vector<TokenLoss>& losses = joined.passes[i].losses;
    for (size_t k = 0; k < losses.size() && k < peer.passes[i].losses.size(); ++k) {
      if (!losses[k].has_own_labels_only) continue;
      for (const auto field : {&TokenLoss::loss_sum, &TokenLoss::own_sum, &TokenLoss::sequence_sum})
        losses[k].*field += peer.passes[i].losses[k].*field;
    }
  }
}

RankTrace joined(const Job& peers) {
  RankTrace trace = peers.first();
  for (auto& [key, update] : trace.updates) {
    for (const RankTrace* peer : std::span(peers.ranks).subspan(1)) {
      if (peer->updates.contains(key)) add_peer(update, peers.first().updates.at(key), peer->updates.at(key));
    }
  }
  return trace;
}

}  // namespace

bool get_other_gradients(const Update& first, const Update& peer, size_t parameter) {
  return !(distance_between(part_of(first.gradient, first, parameter), part_of(peer.gradient, peer, parameter)) <
           kSame);
}

ModelParts::ModelParts(const Job& job) : whole_(job), replicas_(job) {
  if (!job.is_whole() || std::ranges::any_of(job.ranks, [](const RankTrace* rank) { return rank->updates.empty(); }))
    return;
  std::vector<Job> groups;
  for (const RankTrace* rank : job.ranks) {
    if (is_earlier_stage(*rank)) continue;
    const auto group = std::ranges::find_if(groups, [&](const Job& each) {
      return std::ranges::all_of(each.ranks, [&](const RankTrace* member) { return are_peers(*member, *rank); });
    });
    (group == groups.end() ? groups.emplace_back() : *group).ranks.push_back(rank);
  }
  const auto is_like_first = [&](const Job& each) { return each.ranks.size() == groups.front().ranks.size(); };
  if (groups.empty() || groups.size() == job.ranks.size() || !std::ranges::all_of(groups, is_like_first)) return;

  peers_ = groups;
  replicas_.ranks.clear();
  for (const Job& group : groups) {
    RankTrace& trace = joined_.emplace_back(joined(group));
    trace.rank = static_cast<int>(replicas_.ranks.size());
    trace.world_size = static_cast<int>(groups.size());
    replicas_.ranks.push_back(&trace);
  }
  // Scripts log on the first rank, or on the last stage, or on the last rank.
  for (const RankTrace* rank : {job.ranks.front(), job.ranks.back()}) {
    if (joined_.front().logs.empty()) joined_.front().logs = rank->logs;
  }
}

}  // namespace isoloss::conformance
