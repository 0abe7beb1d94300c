#include "isoloss/conformance/subject/user_command.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <system_error>
#include <thread>
#include <utility>

#include "isoloss/conformance/subject/process.h"

namespace isoloss::conformance {
namespace {

// Schedulers warn a job with the last two.
constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
constexpr std::chrono::milliseconds kMoment{100};

std::atomic<int> received{0};

pid_t start_witness() {
  const pid_t pid = ::fork();
  if (pid != 0) return pid;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int number : kSignals) std::signal(number, [](int) { ::_exit(0); });
  ::closefrom(0);
  while (true) ::pause();
}

void reap(pid_t pid) {
  if (pid > 0 && ::kill(pid, SIGKILL) == 0) ::waitpid(pid, nullptr, 0);
}

}  // namespace

UserCommand::UserCommand(const std::vector<std::string>& command, const std::map<std::string, std::string>& variables,
                         const std::string& log) {
  std::vector<std::string> environment;
  for (const auto& [name, value] : variables) environment.push_back(fmt::format("{}={}", name, value));
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!variables.contains(std::string(*variable, std::strcspn(*variable, "=")))) environment.emplace_back(*variable);
  }
  // What a launcher leaves behind stays below this process, where `end` finds it.
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  for (const int number : kSignals) {
    if (std::signal(number, [](int caught) { received = caught; }) == SIG_IGN) std::signal(number, SIG_IGN);
  }
  posix_spawn_file_actions_t streams;
  ::posix_spawn_file_actions_init(&streams);
  if (!log.empty()) {
    ::posix_spawn_file_actions_addopen(&streams, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    ::posix_spawn_file_actions_addopen(&streams, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
    ::posix_spawn_file_actions_adddup2(&streams, STDOUT_FILENO, STDERR_FILENO);
  }
  std::signal(SIGPIPE, SIG_DFL);
  const int error = ::posix_spawnp(&pid_, command.front().c_str(), &streams, nullptr, c_strings(command).data(),
                                   c_strings(environment).data());
  std::signal(SIGPIPE, SIG_IGN);
  ::posix_spawn_file_actions_destroy(&streams);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start '" + command.front() + "'");
  witness_ = start_witness();
}

UserCommand::~UserCommand() { reap(witness_); }

void UserCommand::forward_signals() {
  if (received == 0) return;
  std::this_thread::sleep_for(kMoment);
  const int number = received.exchange(0);
  if (number != SIGUSR1 && number != SIGUSR2) interruption_ = number;
  if (::waitpid(witness_, nullptr, WNOHANG) == witness_) {
    witness_ = start_witness();
  } else {
    ::kill(pid_, number);
  }
}

std::optional<std::string> UserCommand::wait() {
  std::this_thread::sleep_for(kMoment);
  forward_signals();
  int status = 0;
  if (::waitpid(pid_, &status, WNOHANG) != pid_) return std::nullopt;
  if (WIFSIGNALED(status))
    return fmt::format("the command was killed by signal {} ({})", WTERMSIG(status), ::strsignal(WTERMSIG(status)));
  return WEXITSTATUS(status) == 0 ? "" : fmt::format("the command exited with status {}", WEXITSTATUS(status));
}

void UserCommand::end() {
  reap(std::exchange(witness_, -1));
  do {
    kill_descendants(::getpid());
  } while (::wait(nullptr) > 0);
}

}  // namespace isoloss::conformance
