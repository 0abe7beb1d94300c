#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "isoloss/conformance/judge/trial.h"

namespace isoloss::conformance {

// The inner products that tell how near an observed vector lies to any weighted sum of some others.
struct Products {
  std::vector<std::vector<double>> gram;
  std::vector<double> with_observed;
  double observed_squared = 0;

  double norm_of(const std::vector<double>& weights) const;
  double distance_to(const std::vector<double>& weights) const;
  // The least-squares weights, with NaN for a vector that is zero. Nothing if the others are too nearly dependent.
  std::optional<std::vector<double>> best_weights() const;
};

Products products_of(const std::vector<std::vector<double>>& vectors, const std::vector<double>& observed);
// Over the parameters that `observed` has.
Products products_of(const std::vector<Weights>& vectors, const Weights& observed);

struct LinearFit {
  std::vector<double> coefficients;  // none if the vectors are too short or too nearly dependent to tell
  double residual = INFINITY;        // relative
};
LinearFit least_squares(const std::vector<std::vector<double>>& basis, const std::vector<double>& target);

// The summed loss of each term of each micro-batch, as if it were the whole step. They go term after term.
std::vector<Evaluation> evaluations_alone(Oracle& oracle, const Trial& trial, size_t step);

// The gradient of the part that each of those has in the step.
std::vector<Weights> single_gradients(Oracle& oracle, const Trial& trial, size_t step);

Weights observed_update(const Trial& trial, size_t step, size_t rank = 0);

// How far an observed update may lie from a prediction of this size.
double update_tolerance(const Trial& trial, size_t step, double size);

// Of each term in each micro-batch, term after term.
std::vector<double> counts_in(const Case& c, const Step& step);

std::vector<double> flattened(const PerMicroBatch& values);

}  // namespace isoloss::conformance
