#pragma once

#include "isoloss/conformance/trial.h"

namespace isoloss::conformance {

// Runs trials of one subject, and learns how long they may take.
class Lab {
 public:
  Lab(Subject& subject, Oracle& oracle, Declaration declaration, Seconds timeout)
      : subject_(subject), oracle_(oracle), declaration_(std::move(declaration)), timeout_(timeout) {}

  Trial run(const Case& c) { return run_in_full(c, /*fresh=*/false); }
  // In processes that have run nothing else.
  Trial run_fresh(const Case& c) { return run_in_full(c, /*fresh=*/true); }
  // With a time-out that is only a few times what cases have needed so far. Its hangs are hints, not findings.
  Trial run_hurried(const Case& c);

  const Declaration& declaration() const { return declaration_; }
  Subject& subject() { return subject_; }
  Seconds timeout() const { return timeout_; }
  Oracle& oracle() { return oracle_; }
  int timeouts() const { return timeouts_; }

 private:
  Trial run_in_full(const Case& c, bool fresh);

  Subject& subject_;
  Oracle& oracle_;
  Declaration declaration_;
  Seconds timeout_;
  Seconds slowest_{0};
  int timeouts_ = 0;
};

}  // namespace isoloss::conformance
