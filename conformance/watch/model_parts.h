// Under tensor or pipeline parallelism, not every rank is a replica. Nothing in a trace says which is what, so it is
// told from what the ranks do. An earlier stage calls `backward` on activations, and has no loss. Tensor peers get the
// same loss from the same samples, and yet other gradients; replicas that repeat each other's samples get the same
// ones.
#pragma once

#include <list>
#include <vector>

#include "isoloss/conformance/trace/job.h"

namespace isoloss::conformance {

// Whether two peers' optimizers got gradients for this parameter that differ by more than rounding, or were not seen.
bool get_other_gradients(const Update& first, const Update& peer, size_t parameter);

class ModelParts {
 public:
  explicit ModelParts(const Job& job);
  ModelParts(const ModelParts&) = delete;
  ModelParts& operator=(const ModelParts&) = delete;

  const Job& whole() const { return whole_; }
  // A data-parallel job: of each replica, the first tensor peer of the last stage, with what its peers add to a loss or
  // to a gradient. It is the whole job if the model is not split.
  const Job& replicas() const { return replicas_; }

  // The tensor peers of each replica's last stage.
  const std::vector<Job>& peers() const { return peers_; }
  int tensor_ranks() const { return peers_.empty() ? 1 : static_cast<int>(peers_.front().ranks.size()); }
  bool is_split() const { return replicas_.ranks.size() < whole_.ranks.size(); }
  bool has_stages() const { return replicas_.ranks.size() * tensor_ranks() < whole_.ranks.size(); }

 private:
  Job whole_;
  Job replicas_;
  std::vector<Job> peers_;
  std::list<RankTrace> joined_;
};

}  // namespace isoloss::conformance
