#pragma once

#include <functional>
#include <string>
#include <vector>

#include "arguments.h"
#include "isoloss/reports/progress.h"
#include "isoloss/reports/secrets.h"
#include "isoloss/reports/terminal.h"
#include "known_failures.h"
#include "side_files.h"

namespace isoloss::cli {

// What `check`, `check-loss`, `replay` and `bench` have in common: the report, from its start to its files.
class Run {
 public:
  // Throws UsageError or InputError for a file that cannot be used.
  explicit Run(const Arguments& arguments);

  // Does the work and writes the report, which is partial if the work is interrupted.
  reports::ExitStatus perform(const std::function<void()>& work);

  void print(std::string text);
  // Adds a subject's results, and saves their repro scripts and its log.
  void add(reports::SubjectInfo subject, std::vector<reports::Result> results, std::string log);

  const Arguments& arguments;
  reports::TextStyle style;
  reports::Report report;
  reports::Progress progress;
  std::function<std::string()> closing_text;

 private:
  reports::Secrets secrets_;
  KnownFailuresFile known_failures_;
  SideFiles side_files_;
};

}  // namespace isoloss::cli
