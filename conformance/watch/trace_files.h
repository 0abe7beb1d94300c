#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "isoloss/conformance/trace/job.h"

namespace isoloss::conformance {

// The trace files in a folder and below it. The functions throw InputError for one that is damaged or foreign.
class TraceFolder {
 public:
  explicit TraceFolder(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // Reads the whole messages that have been added since the last call, and gives whether there were any.
  bool read();
  // For a command that has ended: marks each file as complete.
  void seal();
  void require_sealed() const;

  // In the order in which they started. They point into this object.
  std::vector<Job> jobs() const;

 private:
  struct File {
    size_t done = 0;  // bytes
    bool is_sealed = false;
    RankTrace trace;
  };

  static bool read_more(const std::filesystem::path& path, File& file);

  std::filesystem::path folder_;
  std::map<std::filesystem::path, File> files_;
};

}  // namespace isoloss::conformance
