#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

using Group = std::vector<const Result*>;

Group all_of(std::span<const Result> results);

// Groups keep the order in which their first members come.
std::vector<Group> group_by(const Group& results, const std::function<std::string(const Result&)>& key);

// The failures, hangs and errors, in one group for each cause. A group starts with its smallest counterexample, of
// those whose script runs without isoloss if there are any.
std::vector<Group> group_by_cause(const Report& report);

// What went wrong in the group's first case: in the loss and in the update, if both did.
std::string what_happened(const Group& group);

// "deepspeed [zero2-fp32]", with the user's model if there is one.
std::string title_of(const Result& result);

std::string suite_of(const Result& result);

// "torch 2.16.0, transformers 5.27.1".
std::string versions_text(const SubjectInfo& subject);

// "2 fail, 40 pass".
std::string totals(const Group& results);

// The exit status in a few words.
std::string headline(const Report& report);

}  // namespace isoloss::reports
