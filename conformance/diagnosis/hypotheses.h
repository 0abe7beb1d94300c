#pragma once

#include <vector>

#include "isoloss/conformance/diagnosis/failed_trial.h"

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

// Whether in each judged step every rank's update is the predicted one.
bool updates_are(const Trial& trial, const std::function<Weights(size_t step)>& predicted);

// The same samples and ranks, with each window as one micro-batch.
void join_micro_batches(Case& c);

// The stage that holds a parameter; the first for a tied one.
int stage_of(const Case& c, const std::string& parameter);

}  // namespace isoloss::conformance
