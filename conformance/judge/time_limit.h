#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "isoloss/conformance/subject/subject.h"

namespace isoloss::conformance {

enum class RunMode : uint8_t {
  kUsual,
  kFresh,    // in processes that have run nothing else
  kHurried,  // with only a few times what cases have needed so far, so its hangs are hints and not findings
};

// Sets the time-out of each of a subject's runs, and learns from how long they take.
class TimeLimit {
 public:
  explicit TimeLimit(Seconds full) : full_(full) {}

  Seconds full() const { return full_; }
  // A subject that always runs out of time must not cost a time-out for every property.
  bool is_exhausted() const { return timeouts_ >= 4; }

  // Calls `run` with the options for this mode, and gives the trial that it returns.
  template <typename Run>
  auto apply(RunMode mode, const Run& run) {
    if (mode == RunMode::kHurried) return run(RunOptions{.timeout = std::min(full_, Seconds(2) + (3 * slowest_))});
    const auto start = std::chrono::steady_clock::now();
    auto trial = run(RunOptions{full_, mode == RunMode::kFresh});
    const Seconds taken = std::chrono::steady_clock::now() - start;
    if (trial.observed.status != Trace::Status::kHung) slowest_ = std::max(slowest_, taken);
    if (trial.observed.status == Trace::Status::kHung && taken >= full_) ++timeouts_;
    return trial;
  }

 private:
  Seconds full_;
  Seconds slowest_{0};
  int timeouts_ = 0;
};

}  // namespace isoloss::conformance
