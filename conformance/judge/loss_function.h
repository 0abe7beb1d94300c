#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "isoloss/conformance/judge/loss_trial.h"
#include "isoloss/conformance/judge/time_limit.h"
#include "isoloss/conformance/subject/worker.h"

namespace isoloss::conformance {

// A loss function under test, in a worker of its own.
class LossFunction {
 public:
  // Throws LoadError.
  LossFunction(Worker& worker, Seconds timeout) : worker_(worker), loaded_(worker.start()), limit_(timeout) {}

  const LoadReply& loaded() const { return loaded_; }
  bool takes(const std::string& keyword) const { return std::ranges::count(loaded_.keywords, keyword) > 0; }
  bool is_ours() const { return loaded_.is_ours; }
  int most_ranks() const { return loaded_.variants.at(0).max_world; }
  const TimeLimit& limit() const { return limit_; }

  LossTrial run(const LossCase& c, RunMode mode = RunMode::kUsual);
  std::string script(const LossCase& c, const Judgement& judgement);

 private:
  Worker& worker_;
  LoadReply loaded_;
  TimeLimit limit_;
};

}  // namespace isoloss::conformance
