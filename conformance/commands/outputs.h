#pragma once

#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "isoloss/reports/report.h"

namespace isoloss::commands {

// The files that a report is written to. An empty name is none, and "-" is standard output.
struct Outputs {
  std::string json;
  std::string junit;
  std::string html;
  std::string markdown;

  std::vector<std::pair<std::string, std::string>> by_flag() const;
  // Whether one of them takes standard output, which the text for people must then leave alone.
  bool takes_stdout() const;
  // One that cannot be written does not cost the others. Throws std::runtime_error at the end.
  void write(const reports::Report& report) const;
  // Those that would not replace what a file holds.
  Outputs into_new_files() const;

  bool operator==(const Outputs&) const = default;
};

bool is_stdout(const std::string& file);
void write_output(const std::string& file, const std::string& text);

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

// Wrong usage. The message is one line, and names the cause and the remedy.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace isoloss::commands
