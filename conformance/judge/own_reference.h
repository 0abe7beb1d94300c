#pragma once

#include <map>
#include <vector>

#include "isoloss/conformance/judge/trial.h"

namespace isoloss::conformance {

// Under `--objective own`, the right answer is what the subject does with each step as one micro-batch on one replica.
class OwnReference : public Oracle {
 public:
  // `model` only gives the model's initial weights.
  OwnReference(Subject& subject, Oracle& model, Seconds timeout)
      : subject_(subject), model_(model), timeout_(timeout) {}

  Trial run_trial(const Case& drawn, const RunOptions& options);

  // With those that the subject adds, such as an adapter's.
  Weights initial_weights(const Case& c) override;
  // Runs each micro-batch alone, and takes its loss to be a mean over what the objective counts.
  Evaluation evaluate(const Case& c, const Weights& weights, const Step& step, const PerMicroBatch& shares,
                      Arithmetic arithmetic) override;
  // One plain step on these samples. It is 0 if they have no mean.
  Evaluation evaluate_alone(const Case& c, const Weights& weights, const MicroBatch& samples);

 private:
  Trial run(const Case& c, const Weights& initial, const RunOptions& options);

  Subject& subject_;
  Oracle& model_;
  Seconds timeout_;
  std::map<Objective, bool> adds_weights_;
};

}  // namespace isoloss::conformance
