#include "isoloss/reports/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

constexpr std::chrono::milliseconds kRedrawInterval{50};
constexpr const char* kEraseLine = "\r\x1b[K";

size_t terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

bool is_interactive(int descriptor) {
  const char* term = std::getenv("TERM");
  return ::isatty(descriptor) == 1 && std::getenv("CI") == nullptr && term != nullptr &&
         std::string_view(term) != "dumb";
}

Progress::Progress() : live_(is_interactive(STDERR_FILENO)) {}

void Progress::show(const std::string& phase, const std::string& detail) {
  const bool is_new = phase != phase_;
  phase_ = phase;
  if (!live_) {
    if (printed_.insert(phase).second) fmt::print(stderr, "{}\n", printable(phase));
    return;
  }
  const auto now = std::chrono::steady_clock::now();
  if (drawn_ && !is_new && now - drawn_at_ < kRedrawInterval) return;
  // A line that wraps could not be erased.
  fmt::print(stderr, "{}{:.{}}", kEraseLine, printable(phase + "  " + detail), terminal_width() - 1);
  drawn_ = true;
  drawn_at_ = now;
}

void Progress::clear() {
  if (drawn_) std::fputs(kEraseLine, stderr);
  drawn_ = false;
}

}  // namespace isoloss::reports
