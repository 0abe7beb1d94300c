#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/commands/outputs.h"

namespace isoloss::commands {

// The files that a command reads, and those that it is going to write. No output may be one of the others, by any path
// or link. The checks come before the work, so that a slip costs neither a file nor a run.
class ClaimedFiles {
 public:
  // `what` ends the sentence "it is ...". A folder stands for the files in it.
  void add_input(const std::filesystem::path& path, const std::string& what);

  // These throw UsageError. A file that is updated keeps what it holds, so it may lie in a folder of inputs.
  void add_output(const std::string& flag, const std::string& file, bool is_updated = false);
  void add_outputs(const Outputs& outputs);

  // Whether this very file has been added.
  bool has(const std::filesystem::path& file) const;

 private:
  struct Claim {
    std::filesystem::path path;
    std::string what;
  };

  std::optional<std::string> claim_on(const std::filesystem::path& file, bool is_updated) const;

  std::vector<Claim> claims_;
  bool is_stdout_taken_ = false;
};

// Throws UsageError if this path is FILE.py:FUNCTION, which a flag without its own value has swallowed.
void refuse_function_as_path(const std::string& flag, const std::string& path);

}  // namespace isoloss::commands
