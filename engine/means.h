#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/engine/losses.h"

namespace isoloss::engine {

// One micro-batch's unscaled losses, by the names of their terms.
using Losses = std::map<std::string, Loss>;

// A term's mean over all micro-batches of all ranks, without its weight.
struct Mean {
  double value = 0;   // 0 if nothing counted
  int64_t count = 0;  // the divisor, or the targets of a weighted mean
};

using Means = std::map<std::string, Mean>;

// Throws in the name of `op` unless `mean` is a floating-point scalar.
void check_scalar(const char* op, const std::string& name, const at::Tensor& mean);

// Running means of named terms. The sums are float64 and stay on the device, so adding does not wait for it.
class RunningMeans {
 public:
  RunningMeans(const std::vector<std::string>& names, at::Device device);

  // Throws in the name of `op` if a loss is of no known term, is not a scalar or has a negative count.
  void check(const char* op, const Losses& losses) const;

  // A loss without a target adds nothing, even if its mean is NaN.
  void add(const Losses& losses);

  // Every rank calls this, with the same names.
  Means over_ranks(c10d::ProcessGroup& group) const;

 private:
  struct Slot {
    int64_t index = 0;
    int64_t count = 0;
    double divisor = 0;
  };

  std::map<std::string, Slot> slots_;
  at::Tensor sums_;
};

}  // namespace isoloss::engine
