#pragma once

#include <map>
#include <string>
#include <vector>

#include "isoloss/conformance/case.h"

namespace isoloss::conformance {

// A step's loss is the weighted sum of its terms' means. Each term has a count of its own.
struct Term {
  std::string name;
  double weight = 1;
};

std::vector<Term> terms_of(Objective objective);

bool reads_values(Objective objective);

// A reward model takes a pad token for the end, and advantages are defined on a response without gaps.
bool needs_unbroken_samples(Objective objective);

// What the term's mean divides by in this micro-batch.
int count_of(const Case& c, size_t term, const MicroBatch& micro_batch);

// One number for each term and each of a step's micro-batches.
using PerMicroBatch = std::vector<std::vector<double>>;

// The factor by which each micro-batch's summed losses enter the step's loss, the term's weight included.
PerMicroBatch right_shares(const Case& c, const Step& step);

double weighted_sum(const PerMicroBatch& shares, const PerMicroBatch& sums);

// A sample's ids, labels and mask, and whatever else the objective reads; docs/your-loop.md lists the names. The rest
// follows from the tokens, so that shrinking need not know about it. Padding a sample pads each with 0, bar the labels.
std::map<std::string, std::vector<double>> inputs_of(const Case& c, const Sample& sample);

enum class InputKind : uint8_t { kIds, kMask, kReal };
InputKind kind_of_input(const std::string& name);

}  // namespace isoloss::conformance
