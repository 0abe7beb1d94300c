#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <vector>

#include "isoloss/conformance/diagnosis/differences.h"
#include "isoloss/conformance/diagnosis/fit.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/judge/trial.h"

namespace isoloss::conformance {

// A step's micro-batches, one by one. The lists go term after term.
struct Parts {
  std::vector<double> counts;
  std::vector<double> loss_sums;
  Products products;                 // of their gradients, each times -lr, and rank 0's update
  bool add_up = true;                // some weighting of them gives the unsplit step
  bool is_mean = true;               // whose weights add up to 1
  bool has_measured_counts = false;  // which are not the objective's
};

// Under a loss that couples a step's samples, a micro-batch has one part in the step and another when it is alone.
enum class View : uint8_t { kInStep, kAlone };

// The further runs that diagnosis makes of one subject. Its failures mostly need the same ones.
class TrialCache {
 public:
  explicit TrialCache(TrialRunner& runner) : runner_(runner) {}

  TrialRunner& runner() { return runner_; }
  const Trial& run(const Case& c);
  const Parts& parts(const Trial& trial, size_t step, View view = View::kInStep);
  const Differences& differences();

 private:
  struct Known {
    Case c;
    size_t step;
    View view;
    Parts parts;
  };

  TrialRunner& runner_;
  std::list<Trial> trials_;
  std::list<Known> parts_;
  std::optional<Differences> differences_;
};

// One confirmed failure, and the questions that a hypothesis may ask about it.
struct FailedTrial {
  TrialCache& trials;
  const Property& property;
  const Trial& trial;
  Judgement judgement;

  const Case& c() const { return trial.c; }
  bool completed() const { return trial.observed.status == Trace::Status::kCompleted; }
  const Trial& run(const Case& other) const { return trials.run(other); }
  Case edited(const std::function<void(Case&)>& edit) const;

  // Whether what is wrong here is right in the other case, or wrong there too. Both are false if it cannot be judged.
  bool is_right_in(const Case& other) const;
  bool is_wrong_in(const Case& other) const;
  // Whether the edit cures the failure, both in the counterexample and in the same case with other tokens.
  bool is_cured_by(const std::function<void(Case&)>& edit) const;
  // Whether a prediction holds here, and then in new, larger cases of the property's scenario.
  bool always(const std::function<bool(const Trial&)>& predicted) const;
};

// The same split and counts with other tokens and weights.
Case with_other_tokens(Case c, int variation);

// Whether the subject reported every step, and each has a right answer to compare with.
bool is_whole(const Trial& trial);

}  // namespace isoloss::conformance
