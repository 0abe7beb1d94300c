#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "isoloss/engine/master_weights.h"
#include "isoloss/engine/parallel.h"
#include "isoloss/engine/window.h"

namespace isoloss::engine {

// What the ranks of the tensor axis do together for a step. All of them call each method.
class TensorPeers {
 public:
  // Throws on every peer if `axes` lists a tensor that is no parameter, or if the peers' copies of a weight differ.
  TensorPeers(const Axes& axes, const MasterWeights& weights, at::Device device, int64_t bucket_bytes);

  void check_same(const Window& window) const;

  // Gives every copy the whole gradient, the same on all peers.
  void complete_gradients() const;

  // As `unscale_gradients` for some of the masters, but with the squares of all peers, in which a copy counts once.
  double unscale(const std::vector<at::Tensor>& masters, double scale) const;

  const GroupHandle& group() const { return group_; }

 private:
  GroupHandle group_;
  at::Device device_;
  int64_t bucket_bytes_;
  std::vector<at::Tensor> copies_;  // of the masters
  std::vector<at::Tensor> partial_;
};

}  // namespace isoloss::engine
