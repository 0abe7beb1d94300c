#include "isoloss/conformance/diagnosis/fit.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

double inner(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

double Products::norm_of(const std::vector<double>& weights) const {
  double squared = 0;
  for (size_t i = 0; i < gram.size(); ++i) squared += weights[i] * inner(gram[i], weights);
  return std::sqrt(std::abs(squared));
}

double Products::distance_to(const std::vector<double>& weights) const {
  return std::sqrt(std::abs(observed_squared - (2 * inner(weights, with_observed)) + std::pow(norm_of(weights), 2)));
}

// Gauss-Jordan elimination. A Gram matrix needs no pivoting, and each pivot is the part of a vector that those before
// it do not explain.
std::optional<std::vector<double>> Products::best_weights() const {
  constexpr double kLeastNewPart = 1e-6;
  std::vector<std::vector<double>> rows = gram;
  std::vector<double> right = with_observed;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (gram[i][i] == 0) continue;
    if (!(rows[i][i] > kLeastNewPart * gram[i][i])) return std::nullopt;
    for (size_t other = 0; other < rows.size(); ++other) {
      const double factor = other == i ? 0 : rows[other][i] / rows[i][i];
      for (size_t column = i; column < rows.size(); ++column) rows[other][column] -= factor * rows[i][column];
      right[other] -= factor * right[i];
    }
  }
  for (size_t i = 0; i < rows.size(); ++i) right[i] = gram[i][i] == 0 ? NAN : right[i] / rows[i][i];
  return right;
}

Products products_of(const std::vector<std::vector<double>>& vectors, const std::vector<double>& observed) {
  Products products{.observed_squared = inner(observed, observed)};
  for (size_t i = 0; i < vectors.size(); ++i) {
    products.with_observed.push_back(inner(observed, vectors[i]));
    products.gram.emplace_back(vectors.size());
    for (size_t j = 0; j <= i; ++j) products.gram[i][j] = products.gram[j][i] = inner(vectors[i], vectors[j]);
  }
  return products;
}

Products products_of(const std::vector<Weights>& vectors, const Weights& observed) {
  const auto flat = [&](const Weights& weights) {
    std::vector<double> values;
    for (const auto& [name, unused] : observed) std::ranges::copy(weights.at(name), std::back_inserter(values));
    return values;
  };
  std::vector<std::vector<double>> flats;
  std::ranges::transform(vectors, std::back_inserter(flats), flat);
  return products_of(flats, flat(observed));
}

LinearFit least_squares(const std::vector<std::vector<double>>& basis, const std::vector<double>& target) {
  const Products products = products_of(basis, target);
  const std::optional<std::vector<double>> best = products.best_weights();
  if (!best || target.size() < (2 * basis.size()) + 2) return {};
  std::vector<double> known = *best;
  std::ranges::replace_if(known, [](double value) { return std::isnan(value); }, 0.0);
  // Each unknown explains a share of any noise by chance.
  const double freedom = 1 - (static_cast<double>(basis.size()) / static_cast<double>(target.size()));
  return {*best, products.distance_to(known) / std::sqrt(products.observed_squared * freedom)};
}

std::vector<Evaluation> evaluations_alone(Oracle& oracle, const Trial& trial, size_t step) {
  const size_t terms = terms_of(trial.c.objective).size();
  std::vector<Evaluation> evaluations;
  for (size_t term = 0; term < terms; ++term) {
    for (const MicroBatch* batch : micro_batches(trial.c.steps[step])) {
      PerMicroBatch shares(terms, {0.0});
      shares[term] = {1.0};
      const Step alone(1, Window(1, *batch));
      evaluations.push_back(oracle.evaluate(trial.c, trial.expected[step].before, alone, shares, Arithmetic::kExact));
    }
  }
  return evaluations;
}

std::vector<Weights> single_gradients(Oracle& oracle, const Trial& trial, size_t step) {
  std::vector<Weights> gradients;
  if (!record_of(trial.c.objective).is_coupled) {
    for (Evaluation& alone : evaluations_alone(oracle, trial, step)) gradients.push_back(std::move(alone.gradient));
    return gradients;
  }
  const Step& samples = trial.c.steps[step];
  PerMicroBatch shares(terms_of(trial.c.objective).size(), std::vector<double>(micro_batches(samples).size()));
  for (std::vector<double>& term : shares) {
    for (double& share : term) {
      share = 1;
      gradients.push_back(
          oracle.evaluate(trial.c, trial.expected[step].before, samples, shares, Arithmetic::kExact).gradient);
      share = 0;
    }
  }
  return gradients;
}

Weights observed_update(const Trial& trial, size_t step, size_t rank) {
  return plus(trial.observed.ranks[rank][step].weights, trial.expected[step].before, -1);
}

double update_tolerance(const Trial& trial, size_t step, double size) {
  // The conditioning was measured for the right weighting, and another may have more cancellation.
  constexpr double kAllowance = 2;
  return (kAllowance * trial.expected[step].gradient_tolerance * size) +
         rounding_of(trial.c, trial.observed.ranks[0][step].weights);
}

std::vector<double> counts_in(const Case& c, const Step& step) {
  std::vector<double> counts;
  for (size_t term = 0; term < terms_of(c.objective).size(); ++term) {
    for (const MicroBatch* batch : micro_batches(step)) counts.push_back(count_of(c, term, *batch));
  }
  return counts;
}

std::vector<double> flattened(const PerMicroBatch& values) {
  std::vector<double> flat;
  for (const std::vector<double>& term : values) flat.insert(flat.end(), term.begin(), term.end());
  return flat;
}

}  // namespace isoloss::conformance
