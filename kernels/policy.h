#pragma once

#include <cmath>
#include <cstdint>

#include "isoloss/kernels/cross_entropy.h"
#include "isoloss/kernels/portable.h"

// A row of logits z as a policy p = softmax(z / temperature): its target's log-probability, and its entropy H.
//
// With x = (z - max) / temperature, the gradient of log p[y] for x is onehot(y) - p, and that of H is -p (x - mean),
// where the mean of x is taken under p.
namespace isoloss::kernels {

struct PolicyArgs {
  Dtype dtype = Dtype::kFloat32;
  OutputRows logits;  // without gaps in a row
  int64_t rows = 0;
  const int64_t* targets = nullptr;  // an ignored row is not read, and its results are 0
  float inverse_temperature = 1;
  float* results = nullptr;         // [rows, 2]: the log-probability and the entropy
  const float* upstream = nullptr;  // their gradients, if the logits are to be replaced by their own
};

struct PolicyKernels {
  void (*policy)(const PolicyArgs&, const Queue&);
};

// exp(x) is 0 here. Holding x above it keeps a logit of -inf from giving 0 * inf.
inline constexpr float kLeastExponent = -128;

struct PolicySums {
  double terms;     // of exp(x)
  double weighted;  // of x exp(x)
};

ISOLOSS_PORTABLE void write_policy_results(const PolicyArgs& args, int64_t row, PolicySums sums, float at_target) {
  const double log_sum = log(sums.terms);
  args.results[2 * row] = static_cast<float>(at_target - log_sum);
  args.results[2 * row + 1] = static_cast<float>(log_sum - sums.weighted / sums.terms);
}

// A logit's gradient is exp(x) * (constant + slope * x), and the target's has `of_target` more.
struct PolicyGradient {
  float constant;
  float slope;
  float of_target;

  ISOLOSS_PORTABLE float at_target(float x) const {
    return of_target + expf(x) * (constant + slope * fmaxf(x, kLeastExponent));
  }
};

ISOLOSS_PORTABLE PolicyGradient policy_gradient(const PolicyArgs& args, int64_t row, PolicySums sums) {
  const double of_target = double{args.upstream[2 * row]} * args.inverse_temperature;
  const double of_entropy = double{args.upstream[2 * row + 1]} * args.inverse_temperature;
  return {static_cast<float>((of_entropy * sums.weighted / sums.terms - of_target) / sums.terms),
          static_cast<float>(-of_entropy / sums.terms), static_cast<float>(of_target)};
}

}  // namespace isoloss::kernels
