#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "isoloss/conformance/kernel/loss_trial.h"
#include "isoloss/conformance/worker/worker.h"

namespace isoloss::conformance {

// A loss function under test, in a worker of its own.
class LossFunction {
 public:
  // Throws LoadError.
  LossFunction(Worker& worker, Seconds timeout) : worker_(worker), loaded_(worker.start()), timeout_(timeout) {}

  const LoadReply& loaded() const { return loaded_; }
  bool takes(const std::string& keyword) const { return std::ranges::count(loaded_.keywords, keyword) > 0; }
  bool is_ours() const { return loaded_.is_ours; }
  int most_ranks() const { return loaded_.variants.at(0).max_world; }
  int timeouts() const { return timeouts_; }

  LossTrial run(const LossCase& c, bool fresh = false);
  std::string script(const LossCase& c, const LossJudgement& judgement);

 private:
  Worker& worker_;
  LoadReply loaded_;
  Seconds timeout_;
  int timeouts_ = 0;
};

}  // namespace isoloss::conformance
