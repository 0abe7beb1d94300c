#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "isoloss/kernels/torch/cross_entropy.h"
#include "isoloss/kernels/torch/devices.h"

namespace isoloss::ops {

// Some rows of logits, with their parts of Steps::targets and of the stats.
struct Rows {
  at::Tensor logits;
  at::Tensor targets;
  at::Tensor stats;
  int64_t first_class = 0;
};

struct Gradient {
  at::Tensor out;
  double scale = 1;
  at::Tensor upstream;  // undefined, or from Steps::upstream_of_rows
};

// The kernels of kernels/cross_entropy.h on tensors, for one set of labels. Every cross-entropy op is made of these.
class Steps {
 public:
  // Checks the options, and finds the targets and the divisor.
  Steps(const char* op, const at::Tensor& labels, int64_t vocab_size, const CrossEntropyOptions& options);

  // [rows]: a class, or kernels::kIgnoredRow.
  const at::Tensor& targets() const { return targets_; }
  bool asynchronous() const { return device_.asynchronous(); }

  at::Tensor empty_stats(int64_t rows) const;
  // The loss's gradient as one number, or as one for each row.
  at::Tensor upstream_of_rows(const at::Tensor& upstream) const;

  void row_stats(const Rows& rows) const;
  void gradient(const Rows& rows, const Gradient& gradient) const;
  void fused(const Rows& rows, const Gradient& gradient) const;
  // The loss. `stats` are those of all rows, for one shard after the other; the first shard's become the whole rows'.
  at::Tensor finish(const at::Tensor& stats, int64_t shards = 1) const;

 private:
  using RowKernel = void (*)(const kernels::RowArgs&, const kernels::Queue&);
  void run(RowKernel kernel, const Rows& rows, const Gradient& gradient) const;

  const char* op_;
  OnDevice device_;
  std::vector<int64_t> shape_;  // of the labels
  bool shift_;
  bool reduce_;
  at::Tensor weight_;
  kernels::Objective objective_;
  at::Tensor targets_;
  at::Tensor totals_;
};

}  // namespace isoloss::ops
