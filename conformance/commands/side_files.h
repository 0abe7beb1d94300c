#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/reports/report.h"

namespace isoloss::commands {

// The folder of --out, which is made when the first file is saved. A file that cannot be written must not cost the
// verdicts, so that is only a warning. A file of an earlier run is replaced. Beside any other, also one of a run that
// overlaps, the new file takes another name.
class SideFiles {
 public:
  SideFiles(const std::string& out, const ClaimedFiles& claimed)
      : folder_(out.empty() ? "isoloss-out" : out), claimed_(claimed) {}

  std::optional<std::string> save_log(const std::string& subject, const std::string& log);
  // Sets `result.repro`, and completes `result.script`.
  void save_repro(reports::Result& result, const reports::SubjectInfo& subject, const reports::Invocation& invocation);

 private:
  std::optional<std::string> save(const std::string& stem, const std::string& extension, const std::string& text);

  std::filesystem::path folder_;
  const ClaimedFiles& claimed_;
  std::filesystem::file_time_type started_ = std::filesystem::file_time_type::clock::now();
  std::map<std::string, std::pair<std::string, std::optional<std::string>>> scripts_;  // by their body: text and file
  bool has_warned_ = false;
};

}  // namespace isoloss::commands
