#pragma once

#include <c10/core/Device.h>

#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/engine/means.h"

namespace isoloss::engine {

// The mean of each named term over all targets of all ranks' batches. Every rank calls the constructor and `means`,
// which communicate. In between, each adds as many batches as it has.
class Evaluation {
 public:
  Evaluation(c10d::ProcessGroup& replicas, const std::vector<std::string>& names, at::Device device);

  // A batch may leave out a term for which it has no target.
  void add(const Losses& losses);

  Means means() const { return means_.over_ranks(replicas_); }

 private:
  c10d::ProcessGroup& replicas_;
  RunningMeans means_;
};

}  // namespace isoloss::engine
