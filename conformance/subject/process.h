#pragma once

#include <sys/types.h>

#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

#include "isoloss/conformance/subject/subject.h"

namespace isoloss::conformance {

// A new temporary folder, removed with all that it holds. Throws std::system_error.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// The worker could not be started, went away or stopped answering.
class WorkerLost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// For exec. The pointers lead into `strings`, and the last is null.
std::vector<char*> c_strings(const std::vector<std::string>& strings);

// Also those that have left its group. A process that adopts its orphans has all of them below it.
void kill_descendants(pid_t pid);

// The seconds of CPU time that they have used.
double work_of_descendants(pid_t pid);

// A worker: a child in a session of its own, with a socket for the protocol and a scratch folder. All that it starts
// and all that it leaves in the folder end with this object.
class Process {
 public:
  // The end of what it prints is kept in `log`, which must outlive it.
  Process(const std::vector<std::string>& command, std::string& log);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // Sends one message and gives the one that answers it. Throws WorkerLost.
  std::string exchange(const std::string& request, Seconds timeout);

 private:
  void spawn(const std::vector<std::string>& command, int socket, int output);
  bool read_output();
  std::string how_it_ended();
  void release();

  std::string& log_;
  Scratch scratch_;
  pid_t pid_ = -1;
  int socket_ = -1;
  int output_ = -1;
};

}  // namespace isoloss::conformance
