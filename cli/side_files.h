#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "isoloss/reports/report.h"

namespace isoloss::cli {

// The folder of --out, which is made when the first file is saved. A file that cannot be written must not cost the
// verdicts, so that is only a warning. A file of an earlier run is replaced, and one of a run that overlaps is not.
class SideFiles {
 public:
  explicit SideFiles(const std::string& out) : folder_(out.empty() ? "isoloss-out" : out) {}

  std::optional<std::string> save_log(const std::string& subject, const std::string& log);
  // Sets `result.repro`, and completes `result.script`.
  void save_repro(reports::Result& result, const reports::SubjectInfo& subject, const reports::Invocation& invocation);

 private:
  std::optional<std::string> save(const std::string& stem, const std::string& extension, const std::string& text);

  std::filesystem::path folder_;
  std::filesystem::file_time_type started_ = std::filesystem::file_time_type::clock::now();
  bool has_warned_ = false;
};

}  // namespace isoloss::cli
