#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "isoloss/conformance/commands/arguments.h"
#include "isoloss/conformance/commands/known_failures.h"
#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/side_files.h"
#include "isoloss/reports/progress.h"
#include "isoloss/reports/secrets.h"
#include "isoloss/reports/terminal.h"

namespace isoloss::commands {

// What `check`, `check-loss`, `replay` and `bench` have in common: the report, from its start to its files.
class Run {
 public:
  // Throws UsageError or InputError for a file that cannot be used.
  explicit Run(const Arguments& arguments);

  // Does the work and writes the report, which is partial if the work is interrupted.
  reports::ExitStatus perform(const std::function<void()>& work);

  // What a subject said must have gone through `secrets`.
  void print(const std::string& text);
  // Tells of a finding at once, if it is the subject's first with this cause. The closing text has it in full.
  void announce(const std::string& subject, reports::Result finding);
  // Adds a subject's results, and saves their repro scripts and its log.
  void add(reports::SubjectInfo subject, std::vector<reports::Result> results, std::string log);

  const Arguments& arguments;
  const reports::Secrets secrets;
  reports::TextStyle style;
  reports::Report report;
  reports::Progress progress;
  std::function<std::string()> closing_text;

 private:
  void write_report();

  std::set<std::string> announced_;
  ClaimedFiles files_;
  KnownFailuresFile known_failures_;
  SideFiles side_files_;
};

reports::Secrets secrets_of(const Arguments& arguments);

}  // namespace isoloss::commands
