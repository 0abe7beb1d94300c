#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace isoloss::engine {

enum class Reduction {
  kTokenMean,     // every target of the step counts the same
  kBatchMean,     // every micro-batch of the step counts the same
  kWeightedMean,  // every target of the step counts by its weight
};

// The name of the term in a window or an evaluation that was given no names.
inline constexpr const char* kOnlyTerm = "loss";

// One term of the step's loss, which is the sum over terms of the weight times the term's mean over the whole step.
struct Term {
  // One count for each micro-batch, in the order of the calls to `backward`. A count may be 0, and there may be none.
  static Term token_mean(std::string name, double weight, std::vector<int64_t> target_counts);

  // The mean of micro-batch means, which depends on the split unless all micro-batches have as many targets.
  static Term batch_mean(std::string name, double weight, int64_t length);

  // The sum of its targets' weights for each micro-batch.
  static Term weighted_mean(std::string name, double weight, std::vector<double> weight_sums);

  // How much a micro-batch counts.
  double divisor(size_t index) const {
    return reduction == Reduction::kWeightedMean ? weight_sums[index] : static_cast<double>(counts[index]);
  }

  std::string name;
  double weight = 1;  // 0 reports the term without training on it
  Reduction reduction = Reduction::kTokenMean;
  std::vector<int64_t> counts;  // in a weighted mean, 1 where the sum of the weights is positive
  std::vector<double> weight_sums;
};

// One rank's micro-batches of one step, and how much each counts in each term of the step's loss.
class Window {
 public:
  // Windows of one term, of weight 1.
  static Window token_mean(std::vector<int64_t> target_counts);
  static Window batch_mean(int64_t length);
  static Window weighted_mean(std::vector<double> weight_sums);

  // All ranks give the same names, weights and reductions, in the same order.
  explicit Window(std::vector<Term> terms);

  const std::vector<Term>& terms() const { return terms_; }
  size_t length() const { return terms_.front().counts.size(); }

 private:
  std::vector<Term> terms_;
};

}  // namespace isoloss::engine
