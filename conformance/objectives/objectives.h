#pragma once

#include <map>
#include <string>
#include <vector>

#include "isoloss/conformance/case/case.h"

namespace isoloss::conformance {

// A step's loss is the weighted sum of its terms' means. Each term has a count of its own.
struct Term {
  std::string name;
  double weight = 1;
  int (*count)(const Sample&) = [](const Sample& sample) { return sample.targets(); };
};

// A sample's tensors by name. docs/your-loop.md lists the names.
using Inputs = std::map<std::string, std::vector<double>>;

// All that the harness knows about an objective.
struct ObjectiveRecord {
  Objective name;
  std::vector<Term> terms{{"loss"}};
  bool reads_values = false;            // so the model gets a value head
  bool needs_unbroken_samples = false;  // without left padding, and without gaps between their targets
  bool has_answers = false;             // a sample is a prompt with two answers, of which its targets are the first
  bool is_coupled = false;              // in its last term, a sample's loss depends on the step's other samples
  // Otherwise the right answer comes from the model of --model or from the subject's unsplit run, and no subject can
  // declare it.
  bool has_reference = true;
  // What it reads besides ids, labels and mask. That follows from the tokens, so that shrinking need not know about it.
  void (*add_inputs)(const Case&, const Sample&, Inputs&) = [](const Case&, const Sample&, Inputs&) {};
};

const std::vector<ObjectiveRecord>& objective_records();
std::vector<Objective> all_objectives();  // that have a reference
bool is_objective(const std::string& name);
const ObjectiveRecord& record_of(const Objective& objective);

inline const std::vector<Term>& terms_of(const Objective& objective) { return record_of(objective).terms; }

// What the term's mean divides by in this micro-batch.
int count_of(const Case& c, size_t term, const MicroBatch& micro_batch);

// One number for each term and each of a step's micro-batches.
using PerMicroBatch = std::vector<std::vector<double>>;

// The factor by which each micro-batch's summed losses enter the step's loss, the term's weight included.
PerMicroBatch right_shares(const Case& c, const Step& step);

double weighted_sum(const PerMicroBatch& shares, const PerMicroBatch& sums);

// Padding a sample pads each of these with 0, bar the labels.
Inputs inputs_of(const Case& c, const Sample& sample);

enum class InputKind : uint8_t { kIds, kMask, kReal };
InputKind kind_of_input(const std::string& name);

}  // namespace isoloss::conformance
