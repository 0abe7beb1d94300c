#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/judge/judgement.h"
#include "isoloss/conformance/judge/time_limit.h"
#include "isoloss/conformance/oracle/exact_loss.h"
#include "isoloss/conformance/subject/worker.h"

namespace isoloss::conformance {

// One run of a case, with its answer if it completed.
struct LossTrial {
  LossCase c;
  Trace observed;
  ExactLoss exact;
};

enum class LossAspect : uint8_t { kLoss, kGradient, kBoth, kInputs };

// Our own ops are held to the `strict` bounds; docs/suites.md gives both. A function that raised or hung fails.
// The judgement's `value` is "loss", "gradient", "inputs", or "call" for a failure of the call as a whole.
Judgement judge(const LossTrial& trial, LossAspect aspect, bool strict);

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
