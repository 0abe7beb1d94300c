#include "isoloss/conformance/trace/weights.h"

#include <cmath>
#include <numeric>

namespace isoloss::conformance {

double dot(const Weights& a, const Weights& b) {
  double sum = 0;
  for (const auto& [name, values] : a) sum = std::inner_product(values.begin(), values.end(), b.at(name).begin(), sum);
  return sum;
}

double norm(const Weights& a) { return std::sqrt(dot(a, a)); }

double distance(const Weights& a, const Weights& b) { return norm(plus(a, b, -1)); }

Weights scaled(Weights a, double factor) {
  for (auto& [name, values] : a) {
    for (double& value : values) value *= factor;
  }
  return a;
}

Weights plus(Weights a, const Weights& b, double factor_of_b) {
  for (auto& [name, values] : a) {
    const std::vector<double>& other = b.at(name);
    for (size_t i = 0; i < values.size(); ++i) values[i] += factor_of_b * other[i];
  }
  return a;
}

}  // namespace isoloss::conformance
