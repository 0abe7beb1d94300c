#pragma once

#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/diagnosis/failed_trial.h"
#include "isoloss/conformance/judge/loss_trial.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

// A fault that is no mere weighting of micro-batches. `holds` tests its prediction, on fresh cases too.
struct Hypothesis {
  const char* fault;
  bool (*holds)(const FailedTrial&);
  // An independent fault is tested on cases that isolate it, so several such faults may be named together.
  bool is_independent = false;
};

std::vector<Hypothesis> step_hypotheses();
std::vector<Hypothesis> precision_hypotheses();
std::vector<Hypothesis> optimizer_hypotheses();
std::vector<Hypothesis> scaling_hypotheses();
std::vector<Hypothesis> pipeline_hypotheses();
std::vector<Hypothesis> mesh_hypotheses();

// Whether in each judged step every rank's update is the predicted one.
bool updates_are(const Trial& trial, const std::function<Weights(size_t step)>& predicted);

// The same samples and ranks, with each window as one micro-batch.
void join_micro_batches(Case& c);

// The stage that holds a parameter; the first for a tied one.
int stage_of(const Case& c, const std::string& parameter);

// Measures the divisors, and names the fault if exactly one explanation survives. It never sees the subject's name.
reports::Diagnosis diagnose(FailedTrial failed);

// What the subject divided each micro-batch's summed loss by, in the loss or the update that is wrong. This assumes no
// particular fault. Nothing if the failure is of another kind, or the case is too large to tell.
std::optional<reports::Divisors> measure_divisors(const FailedTrial& failed);

// "The update divides the micro-batches by 2 and 4, where 3 is right."
std::string describe(const reports::Divisors& divisors, const Case& c);

// The fewest faults of weightings.h, at most two, that predict the wrong loss or update in the counterexample and in
// fresh cases in which look-alikes differ. Empty if none do, or if other faults do just as well. A loss that couples
// the samples of a step, and is taken on each micro-batch instead, is `batch-coupled`.
std::vector<std::string> weighting_faults(const FailedTrial& failed);

// For a subject that is its own reference: those faults, with `batch-coupled` or `aux-loss-scale` if no weighting of
// its micro-batches could be right. That takes the place of a mean of means, whose cure would not help.
std::vector<std::string> with_coupling(const FailedTrial& failed, std::vector<std::string> faults);

// Names the fault behind a failed call of a loss function, if further calls bear one out.
reports::Diagnosis diagnose(LossFunction& function, const LossTrial& trial, LossAspect aspect);

}  // namespace isoloss::conformance
