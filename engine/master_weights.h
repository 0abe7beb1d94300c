#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace torch::optim {
class Optimizer;
}

namespace isoloss::engine {

// The optimizer's parameters, in order. One that it lists twice comes once.
std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer);

// An fp32 copy of each bf16 or fp16 parameter, which takes its place in the optimizer for as long as this object
// lives. Any other parameter is its own master. Gradients add up on the masters.
class MasterWeights {
 public:
  explicit MasterWeights(torch::optim::Optimizer& optimizer);
  ~MasterWeights();

  MasterWeights(const MasterWeights&) = delete;
  MasterWeights& operator=(const MasterWeights&) = delete;

  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  const std::vector<at::Tensor>& masters() const { return masters_; }

  void clear_gradients() const;

  // Moves what a backward pass has left on the copied parameters to their masters, where it is added in fp32.
  void collect_gradients() const;

  // Gives the masters the elements that the caller has set in the parameters, so that no update undoes that. Whoever
  // writes to both calls this too, so that a later write to a master alone is seen as one.
  void adopt_changes() const;

  // Rounds each master into its parameter.
  void copy_to_parameters() const;

 private:
  torch::optim::Optimizer& optimizer_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> masters_;
  // The version counters of each parameter and its master when the two last agreed.
  mutable std::vector<std::pair<int64_t, int64_t>> versions_;
};

}  // namespace isoloss::engine
