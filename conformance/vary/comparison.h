// What `isoloss vary` demands of the runs of one command: each equals the reference, which splits the least.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "isoloss/conformance/vary/splits.h"
#include "isoloss/conformance/watch/properties.h"

namespace isoloss::conformance {

inline constexpr const char* kVarySuite = "vary";
inline constexpr const char* kVarySummary = "A training script under several splits, with `isoloss vary`";

struct SplitRun {
  Split split;
  Job job;
  std::string problem;  // why it cannot be compared
  std::string details;  // the end of its output
  std::vector<FittedStep> steps;
};

// One step of one optimizer, which both runs took from the same weights.
struct StepPair {
  const SplitRun* run;
  const FittedStep* step;
  const FittedStep* reference;
};

// The properties are judged in their order, and each may add to this.
struct Comparison {
  std::vector<std::string> command;
  std::vector<SplitRun> runs;   // the reference, the same again, and then the other splits
  std::vector<StepPair> pairs;  // of those other splits
  double tolerance = 0;         // relative
  std::string doubt;            // why a difference without a known cause may be no fault
  std::vector<std::string> gradient_faults;
};

struct VaryProperty {
  const char* name;
  const char* claim;
  reports::Result (*judge)(Comparison&);
};

std::span<const VaryProperty> vary_properties();
std::vector<reports::Result> judge_splits(Comparison& comparison);

reports::Result judge_split_gradients(Comparison& comparison);
reports::Result judge_split_logs(Comparison& comparison);

// Empty if the run saw the reference's samples from the reference's weights, and split them as it was told to.
std::string why_incomparable(const Comparison& comparison, const SplitRun& run);
bool start_alike(const FittedStep& step, const FittedStep& reference);

// The first module whose output for a sample differs between the runs, in words.
std::optional<std::string> first_coupled_module(const SplitRun& run, const SplitRun& reference, double tolerance);

// How far the step's gradient lies from the reference's, relative to that: in all, and for each parameter.
struct Distance {
  double whole = 0;
  std::vector<double> parameters;
  std::vector<bool> differs;
  bool holds = true;
};
Distance distance_of(const StepPair& pair, double tolerance);

struct Explanation {
  std::vector<std::string> faults;
  std::string words;
  bool is_measured = false;  // it accounts for the difference in full, which chance could not do
};
Explanation explain_gradients(const Comparison& comparison);

}  // namespace isoloss::conformance
