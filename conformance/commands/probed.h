// What `watch` and `vary` share: a user's command that runs with the probe.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/commands/arguments.h"
#include "isoloss/conformance/subject/user_command.h"
#include "isoloss/conformance/watch/trace_files.h"

namespace isoloss::commands {

class ProbedCommand {
 public:
  // The probe leaves its traces in `folder`, and works for as long as this object lives.
  explicit ProbedCommand(const std::filesystem::path& folder);
  ProbedCommand(const ProbedCommand&) = delete;
  ProbedCommand& operator=(const ProbedCommand&) = delete;
  ~ProbedCommand();

  // In the arguments' folder. Throws UsageError if it cannot be started.
  conformance::UserCommand& start(const Arguments& arguments, const std::vector<std::string>& words,
                                  std::map<std::string, std::string> variables = {},
                                  const std::filesystem::path& log = {});

  // Gives whether the traces have grown. After one that is damaged, the probe switches itself off.
  bool read();
  // Whether the ranks have stopped for --steps.
  bool is_due_to_end();
  // For a command that has left no trace.
  std::string what_was_missing() const;

  conformance::TraceFolder traces;
  std::string damage;

 private:
  std::filesystem::path folder_;
  int lock_ = -1;
  std::optional<conformance::UserCommand> command_;
  std::optional<std::chrono::steady_clock::time_point> first_stop_;
};

// The subject's name where no trace gives one.
std::string script_among(const std::vector<std::string>& command);

// The variable's value, with `first` before it.
std::string led_by(const std::string& first, const char* variable);

}  // namespace isoloss::commands
