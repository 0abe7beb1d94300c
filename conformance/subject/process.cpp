#include "isoloss/conformance/subject/process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <system_error>
#include <thread>

#include "isoloss/conformance/subject/interruption.h"
#include "isoloss/conformance/subject/message.h"

namespace isoloss::conformance {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kProtocolDescriptor = 3;
constexpr size_t kLogLimit = size_t{1} << 20U;
constexpr size_t kLineLimit = size_t{256} << 20U;
constexpr int kPollMilliseconds = 200;

using Chunk = std::array<char, 65536>;

void require(bool succeeded, const char* action) {
  if (!succeeded) throw WorkerLost(fmt::format("cannot {}: {}", action, std::strerror(errno)));
}

// Leaves the child unreaped, so that its id, and with it its group's, cannot pass to another process.
bool has_ended(pid_t pid, siginfo_t& info) {
  info.si_pid = 0;
  return ::waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
}

}  // namespace

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

static std::vector<pid_t> children_of(pid_t pid) {
  std::vector<pid_t> all;
  std::error_code gone;
  for (std::filesystem::directory_iterator task(fmt::format("/proc/{}/task", pid), gone), end; task != end;
       task.increment(gone)) {
    std::ifstream children(task->path() / "children");
    all.insert(all.end(), std::istream_iterator<pid_t>(children), {});
  }
  return all;
}

void kill_descendants(pid_t pid) {
  if (pid != ::getpid()) ::kill(pid, SIGSTOP);
  for (const pid_t child : children_of(pid)) {
    kill_descendants(child);
    ::kill(child, SIGKILL);
  }
}

double work_of_descendants(pid_t pid) {
  double seconds = 0;
  for (const pid_t child : children_of(pid)) {
    clockid_t clock{};
    timespec used{};
    if (::clock_getcpuclockid(child, &clock) == 0) ::clock_gettime(clock, &used);
    seconds +=
        static_cast<double>(used.tv_sec) + (1e-9 * static_cast<double>(used.tv_nsec)) + work_of_descendants(child);
  }
  return seconds;
}

Process::Process(const std::vector<std::string>& command, std::string& log) : log_(log) {
  std::array<int, 2> sockets{-1, -1};
  std::array<int, 2> pipe{-1, -1};
  const auto close_child_ends = [&] {
    ::close(sockets[1]);
    ::close(pipe[1]);
  };
  try {
    require(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) == 0, "open a socket");
    socket_ = sockets[0];
    require(::pipe2(pipe.data(), O_CLOEXEC) == 0, "open a pipe");
    output_ = pipe[0];
    ::fcntl(output_, F_SETFL, O_NONBLOCK);
    spawn(command, sockets[1], pipe[1]);
  } catch (...) {
    close_child_ends();
    release();
    throw;
  }
  close_child_ends();
}

Process::~Process() { release(); }

void Process::spawn(const std::vector<std::string>& command, int socket, int output) {
  std::vector<std::string> variables{fmt::format("ISOLOSS_FD={}", kProtocolDescriptor),
                                     "ISOLOSS_SCRATCH=" + scratch_.path().string()};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string_view text(*variable);
    if (!text.starts_with("ISOLOSS_FD=") && !text.starts_with("ISOLOSS_SCRATCH=")) variables.emplace_back(text);
  }

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  posix_spawn_file_actions_adddup2(&actions, socket, kProtocolDescriptor);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t ignored_here;
  sigemptyset(&ignored_here);
  sigaddset(&ignored_here, SIGPIPE);
  posix_spawnattr_setsigdefault(&attributes, &ignored_here);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF);
  pid_t pid = -1;
  const int error = ::posix_spawnp(&pid, command.front().c_str(), &actions, &attributes, c_strings(command).data(),
                                   c_strings(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw WorkerLost(fmt::format("cannot start {}: {}", command.front(), std::strerror(error)));
  pid_ = pid;
}

void Process::release() {
  if (pid_ > 0) {
    kill_descendants(pid_);
    ::kill(-pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
    // The ranks hold the pipe too. Once it closes they are gone, and can put nothing more in the scratch folder.
    const auto deadline = Clock::now() + std::chrono::seconds(1);
    pollfd watched{output_, POLLIN, 0};
    while (read_output() && Clock::now() < deadline) ::poll(&watched, 1, kPollMilliseconds);
  }
  ::close(socket_);
  ::close(output_);
}

// False once nothing more can come.
bool Process::read_output() {
  Chunk chunk;
  const ssize_t size = ::read(output_, chunk.data(), chunk.size());
  if (size > 0) log_.append(chunk.data(), size);
  if (log_.size() > 2 * kLogLimit) log_.erase(0, log_.size() - kLogLimit);
  return size != 0;
}

std::string Process::how_it_ended() {
  siginfo_t info{};
  for (int attempt = 0; attempt < 100 && !has_ended(pid_, info); ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  read_output();
  if (info.si_pid == 0) return "the worker closed its connection";
  if (info.si_code == CLD_EXITED) return fmt::format("the worker exited with status {}", info.si_status);
  return fmt::format("the worker was killed by signal {} ({})", info.si_status, ::strsignal(info.si_status));
}

std::string Process::exchange(const std::string& request, Seconds timeout) {
  const auto deadline = Clock::now() + timeout;
  std::string_view unsent = request;
  std::string reply;
  std::optional<size_t> due;
  std::array watched{pollfd{socket_, 0, 0}, pollfd{output_, POLLIN, 0}};
  while (!due || reply.size() < *due) {
    throw_if_interrupted();
    if (Clock::now() > deadline) throw WorkerLost(fmt::format("the worker did not answer in {:g} s", timeout.count()));
    watched[0].events = unsent.empty() ? POLLIN : POLLOUT;
    // A child of the worker may keep the socket open after the worker has died.
    siginfo_t info{};
    if (::poll(watched.data(), watched.size(), kPollMilliseconds) <= 0 && has_ended(pid_, info)) {
      throw WorkerLost(how_it_ended());
    }
    if (watched[1].revents != 0 && !read_output()) watched[1].fd = -1;
    if (watched[0].revents == 0) continue;

    Chunk chunk;
    const ssize_t size = unsent.empty() ? ::recv(socket_, chunk.data(), chunk.size(), MSG_DONTWAIT)
                                        : ::send(socket_, unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (size <= 0) throw WorkerLost(how_it_ended());
    if (unsent.empty()) {
      reply.append(chunk.data(), size);
      if (!due && reply.find('\n', reply.size() - size) != std::string::npos) due = message_size(reply);
    } else {
      unsent.remove_prefix(size);
    }
    if (!due && reply.size() > kLineLimit) throw WorkerLost("the worker sent a line of more than 256 MiB");
  }
  return reply;
}

Scratch::Scratch() {
  std::string name = (std::filesystem::temp_directory_path() / "isoloss-XXXXXX").string();
  if (::mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category(), "cannot make " + name);
  path_ = std::filesystem::absolute(name);
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace isoloss::conformance
