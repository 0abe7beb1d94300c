#include "isoloss/reports/diff.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>

#include "isoloss/reports/causes.h"
#include "isoloss/reports/report.h"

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

std::optional<Kind> kind_of(Growth growth) {
  if (growth == Growth::kSame) return std::nullopt;
  return growth == Growth::kLarger ? Kind::kWorseFailure : Kind::kSmallerFailure;
}

// For findings without symptoms. Their errors are those of their counterexamples, so they compare only on one case.
std::optional<Kind> compare_counterexamples(const Result& before, const Result& after, bool is_named) {
  const Counterexample was = before.counterexample.value_or(Counterexample{});
  const Counterexample is = after.counterexample.value_or(Counterexample{});
  if (was.expected.has_value() != is.expected.has_value()) return Kind::kNewCause;
  if (was.case_json != is.case_json) return is_named ? std::nullopt : std::optional(Kind::kCannotTell);
  const bool is_value = was.expected || before.error != 0 || after.error != 0;
  if (!is_value) return is_named || before.message == after.message ? std::nullopt : std::optional(Kind::kCannotTell);
  const double scale = std::isnormal(was.expected.value_or(0)) ? std::abs(*was.expected) : 1;
  return kind_of(growth(before.error / scale, after.error / scale, is_named));
}

std::optional<Kind> compare_findings(const Result& before, const Result& after) {
  const std::vector<std::string> known = faults_of(before);
  const std::vector<std::string> found = faults_of(after);
  const auto is_new = [&](const std::string& fault) { return std::ranges::count(known, fault) == 0; };
  // A failure that merely gains a name is told by its symptom, like one that has none.
  if (!known.empty() && (found.empty() || std::ranges::any_of(found, is_new))) return Kind::kNewCause;
  const bool is_named = !known.empty();
  if (before.verdict != after.verdict) return Kind::kNewCause;
  if (!before.symptom || !after.symptom) return compare_counterexamples(before, after, is_named);

  const Symptom& was = *before.symptom;
  const Symptom& is = *after.symptom;
  if (was.kind != is.kind) return Kind::kNewCause;
  if (was.size && is.size) return kind_of(growth(*was.size, *is.size, is_named));
  return is_named || (!was.size && !is.size) ? std::nullopt : std::optional(Kind::kCannotTell);
}

std::optional<Kind> kind_of(const Result* before, const Result* after) {
  if (!is_judged(after)) {
    if (is_judged(before)) return Kind::kLostCoverage;
    const bool is_error = after != nullptr && after->verdict == Verdict::kError;
    return is_error ? std::optional(Kind::kCannotTell) : std::nullopt;
  }
  const bool failed = is_judged(before) && is_finding(before->verdict);
  if (is_finding(after->verdict)) {
    if (failed) return compare_findings(*before, *after);
    return after->known && !is_judged(before) ? Kind::kNewCoverage : Kind::kNewFailure;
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
  std::vector<std::string> marks = faults_of(*result);
  if (result->symptom && result->symptom->kind != name_of(result->verdict)) {
    marks.push_back(symptom_text(*result->symptom));
  }
  return marks.empty() ? state : fmt::format("{} ({})", state, fmt::join(marks, ", "));
}

void compare_results(const Result* before, const Result* after, Changes& changes) {
  const std::optional<Kind> kind = kind_of(before, after);
  if (!kind) return;
  const Result& either = after != nullptr ? *after : *before;
  Change change{*kind, title_of(either), either.property, state_of(before, *kind), state_of(after, *kind)};
  if (after != nullptr && (change.is_regression() || kind == Kind::kCannotTell)) {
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
  // What a partial run did not reach is neither lost nor new.
  const auto is_unreached = [&](const auto* old, const auto* now) {
    return (old == nullptr && before.partial) || (now == nullptr && after.partial);
  };
  const auto extent = [](const Report& report) {
    return report.partial ? "partial (" + report.partial_reason + ")" : "complete";
  };
  if (before.partial || after.partial) {
    changes.push_back({Kind::kCannotTell, "the run", "as a whole", extent(before), extent(after)});
  }
  pair_up(before.results, after.results, result_key, [&](const Result* old, const Result* now) {
    if (!is_unreached(old, now)) compare_results(old, now, changes);
  });

  const auto row_key = [](const Benchmark& row) { return row.name + '\0' + row.contender + '\0' + row.device; };
  pair_up(before.benchmarks, after.benchmarks, row_key, [&](const Benchmark* old, const Benchmark* now) {
    const Benchmark& row = now != nullptr ? *now : *old;
    if (row.role != "ours" || is_unreached(old, now)) return;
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

ExitStatus exit_status(const Changes& changes) {
  if (std::ranges::any_of(changes, &Change::is_regression)) return kFinding;
  return std::ranges::count(changes, Kind::kCannotTell, &Change::kind) > 0 ? kNotChecked : kNothingUnexpected;
}

}  // namespace isoloss::reports
