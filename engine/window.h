#pragma once

#include <cstdint>
#include <vector>

namespace isoloss::engine {

enum class Reduction {
  kTokenMean,  // every target of the step counts the same
  kBatchMean,  // every micro-batch of the step counts the same
};

// One rank's micro-batches of one step, and how much each counts in the step's loss.
class Window {
 public:
  // One count for each micro-batch, in the order of the calls to `backward`. A count may be 0, and there may be none.
  static Window token_mean(std::vector<int64_t> target_counts);

  // The mean of micro-batch means, which depends on the split unless all micro-batches have as many targets.
  static Window batch_mean(int64_t length);

  Reduction reduction() const { return reduction_; }
  const std::vector<int64_t>& counts() const { return counts_; }

 private:
  Window(Reduction reduction, std::vector<int64_t> counts);

  Reduction reduction_;
  std::vector<int64_t> counts_;
};

}  // namespace isoloss::engine
