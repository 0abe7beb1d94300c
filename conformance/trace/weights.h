#pragma once

#include <map>
#include <string>
#include <vector>

namespace isoloss::conformance {

// Each parameter's values, flattened.
using Weights = std::map<std::string, std::vector<double>>;

// Weights as one long vector. A rank may hold only some parameters, so each operation runs over those of `a`.
double dot(const Weights& a, const Weights& b);
double norm(const Weights& a);
double distance(const Weights& a, const Weights& b);
Weights scaled(Weights a, double factor);
Weights plus(Weights a, const Weights& b, double factor_of_b = 1);

}  // namespace isoloss::conformance
