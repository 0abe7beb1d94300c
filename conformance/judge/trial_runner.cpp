#include "isoloss/conformance/judge/trial_runner.h"

#include <malloc.h>

namespace isoloss::conformance {

Trial TrialRunner::run(const Case& c, RunMode mode) {
  Trial trial = limit_.apply(mode, [&](const RunOptions& options) { return run_trial(subject_, oracle_, c, options); });
  // Tensors of ever new shapes leave holes in glibc's heap that it does not reuse, so a long run would keep growing.
  if (mode != RunMode::kHurried) ::malloc_trim(0);
  return trial;
}

}  // namespace isoloss::conformance
