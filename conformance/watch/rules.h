// Which rule the weights of a loss term follow over a run: a right one, a known fault, or none.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "isoloss/conformance/diagnosis/weightings.h"
#include "isoloss/conformance/watch/factors.h"

namespace isoloss::conformance {

// The part of one term that one micro-batch has.
struct Share {
  int rank = 0;
  const Pass* pass = nullptr;
  TokenLoss loss;
  double factor = 0;  // that the pass was given after `backward`
  double count = 0;   // of targets, or of sequences under a mean for each sequence

  // Of each of those, in the gradient that the optimizer got.
  double weight() const { return count > 0 ? factor * loss.mass / count : 0; }
};

struct TermStep {
  const FittedStep* fit;
  std::vector<Share> shares;  // rank after rank
  double tolerance = 0;       // of the weights, relative

  double count() const;
  int length() const;  // of the first rank's window
};

using Steps = std::vector<TermStep>;

// A way to weight a step's micro-batches, and the faults that it would be.
struct WeightHypothesis {
  std::vector<std::string> faults;
  std::function<std::vector<double>(const TermStep&)> weights;
};

bool is_of_weights(const Weighting& weighting);

// The catalogue's weightings that `admits` accepts, alone and combined, the simplest first. The first is the right one.
std::vector<WeightHypothesis> hypotheses(const Steps& steps, const std::function<bool(const Weighting&)>& admits,
                                         size_t most_faults, bool averages_means);

struct Ruling {
  std::string rule;                 // a right one that the weights follow, as --reduction names it
  std::vector<std::string> faults;  // or else the faults that explain them; or neither
  double scale = 1;                 // a constant beside the rule
  bool is_size_unseen = false;      // the script clipped every step in its own way
  WeightHypothesis hypothesis;

  bool is_right() const { return !rule.empty(); }
};

// How far a constant factor may be the script's own choice.
enum class Role : uint8_t {
  kAlone,   // the term is the loss, so a constant that a fault predicts is that fault
  kMain,    // the largest of several, which may have been given a weight below 1
  kSecond,  // any weight will do
};

// `reduction` is the rule that the user has asked for, if any.
Ruling rule_of(const Steps& steps, Role role, const std::string& reduction);

}  // namespace isoloss::conformance
