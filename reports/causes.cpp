#include "isoloss/reports/causes.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "isoloss/reports/formats.h"

namespace isoloss::reports {
namespace {

// Failures without a name go together only if the measurement says the same of them. That says little, so those of two
// variants must also have shown first in the same property, which `firsts` remembers.
std::string cause_of(const Result& result, std::map<std::string, std::string>& firsts) {
  std::string cause = fmt::format("{}", fmt::join(faults_of(result), " "));
  if (cause.empty() && result.diagnosis && result.diagnosis->divisors) {
    cause = result.diagnosis->divisors->fits ? "another weighting" : "no weighting";
    cause += firsts.try_emplace(title_of(result) + cause, result.property).first->second;
  } else if (cause.empty()) {
    cause = result.counterexample && result.details.empty() ? result.counterexample->summary : result.message;
    cause += name_of(result.verdict);
  }
  return fmt::format("{}\n{}\n{}\n{}", result.subject, result.model, result.known, cause);
}

size_t size_of_case(const Result* result) {
  return result->counterexample ? result->counterexample->case_json.size() : 0;
}

const Result* best_example(Group candidates) {
  const auto needs_isoloss = [](const Result* result) { return !has_standalone_script(*result); };
  if (!std::ranges::all_of(candidates, needs_isoloss)) std::erase_if(candidates, needs_isoloss);
  // Sizes that differ by a few digits are the same, and then the suites' order puts the plainest property first.
  const size_t least = size_of_case(std::ranges::min(candidates, {}, size_of_case));
  return *std::ranges::find_if(candidates, [&](const Result* result) { return size_of_case(result) <= least + 20; });
}

}  // namespace

Group all_of(std::span<const Result> results) {
  Group group;
  for (const Result& result : results) group.push_back(&result);
  return group;
}

std::vector<Group> group_by(const Group& results, const std::function<std::string(const Result&)>& key) {
  std::vector<Group> groups;
  std::map<std::string, size_t> places;
  for (const Result* result : results) {
    const auto [place, is_new] = places.emplace(key(*result), groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].push_back(result);
  }
  return groups;
}

std::vector<Group> group_by_cause(const Report& report) {
  Group unexpected = all_of(report.results);
  std::erase_if(unexpected, [](const Result* result) {
    return !is_finding(result->verdict) && result->verdict != Verdict::kError;
  });
  std::map<std::string, std::string> firsts;
  std::vector<Group> groups = group_by(unexpected, [&](const Result& result) { return cause_of(result, firsts); });
  for (Group& group : groups) {
    const auto first = std::ranges::find(group, best_example(group));
    std::rotate(group.begin(), first, first + 1);
  }
  return groups;
}

std::string what_happened(const Group& group) {
  const Result& first = *group.front();
  std::vector<std::string> messages{first.message};
  for (const Result* other : group) {
    const bool is_same_case = first.counterexample && other->counterexample && other->variant == first.variant &&
                              other->counterexample->case_json == first.counterexample->case_json;
    const bool is_same_run = is_of_a_command(first.property) && other->variant == first.variant;
    if ((is_same_case || is_same_run) && std::ranges::count(messages, other->message) == 0)
      messages.push_back(other->message);
  }
  return fmt::format("{}", fmt::join(messages, "; "));
}

std::string title_of(const Result& result) {
  return result.subject + (result.variant.empty() ? "" : " [" + result.variant + "]") +
         (result.model.empty() ? "" : " on " + result.model);
}

std::string suite_of(const Result& result) { return result.property.substr(0, result.property.find('/')); }

std::string versions_text(const SubjectInfo& subject) {
  std::vector<std::string> versions;
  for (const auto& [package, version] : subject.versions) versions.push_back(fmt::format("{} {}", package, version));
  return fmt::format("{}", fmt::join(versions, ", "));
}

std::string totals(const Group& results) {
  std::map<std::string, size_t> counts;
  for (const Result* result : results) ++counts[result->known ? "known to fail" : name_of(result->verdict)];
  std::vector<std::string> parts;
  for (const char* name : {"fail", "hang", "error", "known to fail", "pass", "unsupported"}) {
    if (counts[name] > 0) parts.push_back(fmt::format("{} {}", counts[name], name));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string headline(const Report& report) {
  const ExitStatus status = exit_status(report);
  return status == kNothingUnexpected ? "nothing unexpected" : status == kFinding ? "failed" : "not fully checked";
}

}  // namespace isoloss::reports
