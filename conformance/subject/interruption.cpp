#include "isoloss/conformance/subject/interruption.h"

#include <atomic>
#include <csignal>
#include <ctime>
#include <string>

namespace isoloss::conformance {
namespace {

std::atomic<int> caught{0};
std::atomic<std::time_t> caught_at{0};
std::string inner_reason;

// Launchers send a signal to the process and again to its group. Only a later signal means that the user will not wait.
void on_signal(int number) {
  const std::time_t now = std::time(nullptr);
  if (caught == 0) {
    caught_at = now;
    caught = number;
  } else if (now - caught_at > 2) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
}

}  // namespace

void catch_interruptions() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // Under nohup, a hangup is meant to be ignored.
    if (std::signal(number, on_signal) == SIG_IGN && number == SIGHUP) std::signal(number, SIG_IGN);
  }
}

void interrupt(const std::string& reason) {
  inner_reason = reason;
  throw Interrupted(reason);
}

void throw_if_interrupted() {
  if (caught != 0) {
    const char* const cause = caught == SIGINT ? "Ctrl-C" : caught == SIGTERM ? "SIGTERM" : "SIGHUP";
    throw Interrupted(std::string("interrupted by ") + cause);
  }
  if (!inner_reason.empty()) throw Interrupted(inner_reason);
}

}  // namespace isoloss::conformance
