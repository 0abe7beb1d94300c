#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "isoloss/reports/report.h"

namespace isoloss::reports {

// In the place of a fault's id, for a failure whose cause has no name.
inline constexpr std::string_view kUnnamed = "unnamed";

// One line of a known-failures file; docs/ci.md gives the format. In the patterns, * and ? are wildcards.
struct KnownFailure {
  int line = 0;  // from 1
  std::string subject;
  std::string property;
  std::string variant = "*";
  std::string model = "*";
  std::vector<std::string> faults;  // if there are none, the symptom alone tells the failure
  std::optional<std::string> kind;  // a pattern
  std::optional<double> size;
  bool takes_any_size = false;
  std::string comment;  // the rest of the line, from its #
};

bool matches(std::string_view pattern, std::string_view text);

// Throws InputError. `name` is for messages.
std::vector<KnownFailure> parse_known_failures(std::string_view text, const std::string& name);

struct StaleEntry {
  KnownFailure entry;
  std::string message;
};

// Marks the findings that an entry covers, and gives the entries that cover none. An entry that `is_left_out` is about
// something that this run was not asked to check.
std::vector<StaleEntry> apply_known_failures(const std::vector<KnownFailure>& entries, Report& report,
                                             const std::function<bool(const KnownFailure&)>& is_left_out);

// The file without its stale entries, and with one for each finding that is not known. A new entry takes the place and
// the comment of a stale one that is about the same finding. All other lines stay.
std::string updated_known_failures(std::string_view text, const std::vector<StaleEntry>& stale, const Report& report);

}  // namespace isoloss::reports
