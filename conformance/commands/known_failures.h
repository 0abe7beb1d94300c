#pragma once

#include <string>
#include <vector>

#include "isoloss/conformance/commands/arguments.h"
#include "isoloss/reports/known_failures.h"

namespace isoloss::commands {

// The file of --known-failures, if there is one. It is read before the run, so that a mistake in it shows at once.
class KnownFailuresFile {
 public:
  explicit KnownFailuresFile(const Arguments& arguments);

  // Marks the report, and rewrites the file if asked to. Gives what to tell the user.
  std::string apply(reports::Report& report) const;

 private:
  bool is_a_subject(const std::string& pattern) const;
  reports::Report as_named_in_file(const reports::Report& report) const;
  bool is_left_out(const reports::KnownFailure& entry, const reports::Report& report) const;

  const Arguments& arguments_;
  std::filesystem::path folder_;         // where the paths in the entries start
  std::vector<std::string> properties_;  // all that there are
  std::string text_;
  std::vector<reports::KnownFailure> entries_;
};

}  // namespace isoloss::commands
