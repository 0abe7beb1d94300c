#pragma once

#include <ATen/core/Tensor.h>
#include <rapidcheck.h>

#include <cstdint>
#include <limits>
#include <ostream>

#include "isoloss/kernels/torch/cross_entropy.h"

// Random inputs of the cross-entropy, with their answers from the float64 reference.
namespace isoloss::ops {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Case {
  int64_t batch, length, vocab;
  int layout, seed;
  double spread, centre, masked_share, upstream;
  int64_t ignore_index;
  Reduction reduction;
  bool shift, normalized, weighted;
  double label_smoothing, z_loss, softcap;
};

void showValue(const Case& c, std::ostream& os);
rc::Gen<Case> cases();

struct Problem {
  at::Tensor logits, labels, upstream;
  CrossEntropyOptions options;
  // Each with the absolute error that fp32 arithmetic may add.
  at::Tensor loss, loss_bound, gradient, gradient_bound;
};

// Rows without a target hold NaN, and so do the gaps between elements.
Problem make_problem(const Case& c, at::ScalarType dtype, bool varied_upstream);

at::Tensor last_place(const at::Tensor& exact, at::ScalarType dtype);

void assert_matches(const Problem& p, const at::Tensor& loss, const at::Tensor& gradient);

}  // namespace isoloss::ops
