#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace isoloss::conformance {

// A user's own command. It keeps this process's standard streams and process group, and it gets each signal once:
// directly if that was sent to the group, as Ctrl-C is, and through this process otherwise. It outlives this object.
class UserCommand {
 public:
  // With these variables set. With a `log`, it writes there and has no input. Throws std::system_error if it cannot be
  // started.
  UserCommand(const std::vector<std::string>& command, const std::map<std::string, std::string>& variables,
              const std::string& log);
  UserCommand(const UserCommand&) = delete;
  UserCommand& operator=(const UserCommand&) = delete;
  ~UserCommand();

  // Waits a moment. Once the command has ended, this says how it failed, or is empty if it did not.
  std::optional<std::string> wait();
  // With all the processes that it has started.
  void end();
  // The signal by which the user has asked it to stop, or 0.
  int interruption() const { return interruption_; }

 private:
  void forward_signals();

  pid_t pid_ = -1;
  pid_t witness_ = -1;  // an idle child, which dies of any signal that the whole group gets
  int interruption_ = 0;
};

}  // namespace isoloss::conformance
