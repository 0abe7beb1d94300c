#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/engine/means.h"
#include "isoloss/engine/parallel.h"
#include "isoloss/engine/window.h"

namespace isoloss::engine {

// The same on every rank. It holds neither accumulation scaling nor the fp16 factor.
struct StepLoss {
  double loss = 0;    // the sum of each term's weight times its mean
  int64_t count = 0;  // the sum of the terms' counts
  Means terms;
};

// The accumulation scaling of one step: how much each micro-batch of a window counts, and what they add up to.
// A method that takes `op` throws in that name.
class Shares {
 public:
  // Every replica calls this. It adds up their counts, so that each micro-batch's share is known beforehand.
  // `context` holds those among them that have other slices of the same micro-batches, and may be null.
  Shares(c10d::ProcessGroup& replicas, const GroupHandle& context, Window window, at::Device device);

  // The next micro-batch's losses, for a window of one term.
  Losses named(const char* op, const at::Tensor& mean) const;
  Losses named(const char* op, const Loss& loss) const;

  // The next micro-batch's share of the step's loss, in fp32 or better.
  at::Tensor next(const char* op, const Losses& losses) const;

  // Runs the next micro-batch's backward pass, and returns its share. The fp16 factor enters as the gradient's seed, so
  // no loss ever holds it.
  at::Tensor backward(const char* op, const Losses& losses, double scale) const;

  // Adds the losses that `next` has accepted to their terms' means, and moves on by one micro-batch.
  void advance(Losses losses);

  // Every replica calls this, once its window is complete.
  StepLoss total(const char* op, c10d::ProcessGroup& replicas) const;

  size_t done() const { return done_; }
  size_t length() const { return window_.length(); }

 private:
  int64_t next_count(const char* op, const Term& term) const;

  Window window_;
  at::Device device_;
  std::vector<double> counts_per_rank_;                 // each term's count over all ranks, divided by their number
  std::vector<std::vector<int64_t>> counts_of_slices_;  // for each term and micro-batch, over the context ranks
  RunningMeans means_;
  size_t done_ = 0;
};

}  // namespace isoloss::engine
