#pragma once

#include <chrono>
#include <set>
#include <string>

namespace isoloss::reports {

// Says on standard error what is going on: in one line that is redrawn on a terminal, and otherwise in a plain line for
// each new phase.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { clear(); }

  void show(const std::string& phase, const std::string& detail = "");
  // On a terminal only.
  void show_briefly(const std::string& phase) {
    if (live_) show(phase);
  }
  // Call before printing anything else.
  void clear();

 private:
  bool live_;
  bool drawn_ = false;
  std::string phase_;
  std::set<std::string> printed_;
  std::chrono::steady_clock::time_point drawn_at_;
};

// Whether the descriptor is a terminal that a person watches and that understands escape codes.
bool is_interactive(int descriptor);

}  // namespace isoloss::reports
