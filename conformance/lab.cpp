#include "isoloss/conformance/lab.h"

#include <malloc.h>

#include <algorithm>

namespace isoloss::conformance {

Trial Lab::run_in_full(const Case& c, bool fresh) {
  const auto start = std::chrono::steady_clock::now();
  Trial trial = run_trial(subject_, oracle_, c, {timeout_, fresh});
  const Seconds taken = std::chrono::steady_clock::now() - start;
  if (trial.observed.status == Observation::Status::kCompleted) slowest_ = std::max(slowest_, taken);
  if (trial.observed.status == Observation::Status::kHung && taken >= timeout_) ++timeouts_;
  // Tensors of ever new shapes leave holes in glibc's heap that it does not reuse, so a long run would keep growing.
  ::malloc_trim(0);
  return trial;
}

Trial Lab::run_hurried(const Case& c) {
  return run_trial(subject_, oracle_, c, {.timeout = std::min(timeout_, Seconds(2) + (3 * slowest_))});
}

}  // namespace isoloss::conformance
