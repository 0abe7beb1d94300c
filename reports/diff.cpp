#include "isoloss/reports/diff.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>

#include "isoloss/reports/causes.h"

namespace isoloss::reports {
namespace {

using Kind = Change::Kind;
using Changes = std::vector<Change>;

// Calls `compare` with each item of `after` and its match, and then with those that only `before` has. Null stands for
// a missing one. Items with the same key are paired in their order.
template <class T, class Key, class Compare>
void pair_up(const std::vector<T>& before, const std::vector<T>& after, Key key, Compare compare) {
  std::unordered_map<std::string, std::vector<size_t>> places;
  places.reserve(before.size());
  for (size_t i = before.size(); i-- > 0;) places[key(before[i])].push_back(i);
  std::vector<bool> is_paired(before.size());
  for (const T& item : after) {
    const auto found = places.find(key(item));
    if (found == places.end() || found->second.empty()) {
      compare(nullptr, &item);
      continue;
    }
    is_paired[found->second.back()] = true;
    compare(&before[found->second.back()], &item);
    found->second.pop_back();
  }
  for (size_t i = 0; i < before.size(); ++i) {
    if (!is_paired[i]) compare(&before[i], nullptr);
  }
}

bool is_judged(const Result* result) {
  return result != nullptr && (result->verdict == Verdict::kPass || is_finding(result->verdict));
}

double share_of_tolerance(const Result& result) { return result.tolerance > 0 ? result.error / result.tolerance : 0; }

std::optional<Kind> kind_of(const Result* before, const Result* after) {
  if (!is_judged(after)) return is_judged(before) ? std::optional(Kind::kLostCoverage) : std::nullopt;
  const bool failed = is_judged(before) && is_finding(before->verdict);
  if (is_finding(after->verdict)) {
    if (!failed) return after->known && !is_judged(before) ? Kind::kNewCoverage : Kind::kNewFailure;
    const std::vector<std::string> known = faults_of(*before);
    const auto is_new = [&](const std::string& fault) { return std::ranges::count(known, fault) == 0; };
    // A failure that merely gains a name is no regression.
    const bool has_new_fault = !known.empty() && std::ranges::any_of(faults_of(*after), is_new);
    const bool now_hangs = after->verdict == Verdict::kHang && before->verdict != Verdict::kHang;
    return has_new_fault || now_hangs ? std::optional(Kind::kNewCause) : std::nullopt;
  }
  if (!is_judged(before)) return Kind::kNewCoverage;
  if (before->reduction == "token-mean" && after->reduction == "batch-mean") return Kind::kLostCoverage;
  if (failed) return Kind::kFixed;
  // Rounding errors vary by a small factor with the seed and the machine.
  const double share = share_of_tolerance(*after);
  return share >= 0.25 && share >= 2 * share_of_tolerance(*before) ? std::optional(Kind::kNearerTolerance)
                                                                   : std::nullopt;
}

std::string state_of(const Result* result, Kind kind) {
  if (result == nullptr) return "absent";
  if (kind == Kind::kNearerTolerance) return fmt::format("{:.0f}% of its tolerance", 100 * share_of_tolerance(*result));
  std::string state = name_of(result->verdict);
  if (kind == Kind::kLostCoverage && is_judged(result) && !result->reduction.empty())
    state += " as " + result->reduction;
  if (const auto faults = faults_of(*result); !faults.empty()) state += fmt::format(" ({})", fmt::join(faults, ", "));
  return state;
}

void compare_results(const Result* before, const Result* after, Changes& changes) {
  const std::optional<Kind> kind = kind_of(before, after);
  if (!kind) return;
  const Result& either = after != nullptr ? *after : *before;
  Change change{*kind, title_of(either), either.property, state_of(before, *kind), state_of(after, *kind)};
  if (after != nullptr && change.is_regression()) {
    if (!after->message.empty()) change.after += ": " + after->message;
    if (after->diagnosis) change.causes = after->diagnosis->causes;
  }
  changes.push_back(std::move(change));
}

// That of the row, and of the row that its ratio is taken against.
double noise_of(const Benchmark& row, const Report& report, const char* against) {
  const Benchmark* best = nullptr;
  for (const Benchmark& other : report.benchmarks) {
    const bool competes = other.name == row.name && other.role == against && other.seconds;
    if (competes && (best == nullptr || other.seconds < best->seconds)) best = &other;
  }
  // A row that ran once has no measured noise.
  constexpr double kAssumed = 0.05;
  return std::hypot(row.noise.value_or(kAssumed), best != nullptr ? best->noise.value_or(kAssumed) : 0);
}

// Times differ between machines, so only ratios within a run are compared.
void compare_speed(const Benchmark& before, const Report& old_report, const Benchmark& after, const Report& new_report,
                   Changes& changes) {
  const bool by_peer = before.ratio_to_best_peer && after.ratio_to_best_peer;
  const double was = (by_peer ? before.ratio_to_best_peer : before.ratio_to_limit).value_or(0);
  const double is = (by_peer ? after.ratio_to_best_peer : after.ratio_to_limit).value_or(0);
  if (!(was > 0 && is > 0)) return;
  const char* const against = by_peer ? "peer" : "limit";
  const double noise = std::hypot(noise_of(before, old_report, against), noise_of(after, new_report, against));
  const double gain = std::log(by_peer ? is / was : was / is);
  if (std::abs(gain) <= std::max(0.15, 3 * noise)) return;
  const char* const unit = by_peer ? "times as fast as the best peer" : "times a copy";
  changes.push_back({gain < 0 ? Kind::kSlower : Kind::kFaster, after.name, after.contender, fmt::format("{:.3g}", was),
                     fmt::format("{:.3g} {}", is, unit)});
}

void compare_versions(const std::string& owner, const std::map<std::string, std::string>& before,
                      const std::map<std::string, std::string>& after, Changes& changes) {
  std::map<std::string, std::pair<std::string, std::string>> both;
  for (const auto& [name, version] : before) both[name] = {version, "absent"};
  for (const auto& [name, version] : after) both.try_emplace(name, "absent", "").first->second.second = version;
  for (const auto& [name, pair] : both) {
    if (pair.first != pair.second) changes.push_back({Kind::kVersion, owner, name, pair.first, pair.second});
  }
}

}  // namespace

Changes diff(const Report& before, const Report& after) {
  Changes changes;
  const auto result_key = [](const Result& r) {
    return r.subject + '\0' + r.variant + '\0' + r.model + '\0' + r.property;
  };
  pair_up(before.results, after.results, result_key,
          [&](const Result* old, const Result* now) { compare_results(old, now, changes); });
  if (after.partial && !before.partial) {
    changes.push_back({Kind::kLostCoverage, "the run", "as a whole", "complete", "partial: " + after.partial_reason});
  }

  const auto row_key = [](const Benchmark& row) { return row.name + '\0' + row.contender + '\0' + row.device; };
  pair_up(before.benchmarks, after.benchmarks, row_key, [&](const Benchmark* old, const Benchmark* now) {
    const Benchmark& row = now != nullptr ? *now : *old;
    if (row.role != "ours") return;
    if (now == nullptr) return changes.push_back({Kind::kLostCoverage, row.name, row.contender, "measured", "absent"});
    if (!now->correct && (old == nullptr || old->correct)) {
      changes.push_back({Kind::kNewFailure, row.name, row.contender, old != nullptr ? "right" : "absent", row.message});
    }
    if (old != nullptr) compare_speed(*old, before, *now, after, changes);
  });

  compare_versions("the environment", before.environment, after.environment, changes);
  pair_up(
      before.subjects, after.subjects, [](const SubjectInfo& subject) { return subject.name; },
      [&](const SubjectInfo* old, const SubjectInfo* now) {
        if (old != nullptr && now != nullptr) compare_versions(now->name, old->versions, now->versions, changes);
      });

  std::map<Kind, Changes> by_kind;
  for (Change& change : changes) by_kind[change.kind].push_back(std::move(change));
  changes.clear();
  for (auto& [kind, some] : by_kind) std::ranges::move(some, std::back_inserter(changes));
  return changes;
}

}  // namespace isoloss::reports
