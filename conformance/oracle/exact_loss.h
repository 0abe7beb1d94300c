#pragma once

#include <vector>

#include "isoloss/conformance/case/loss_case.h"
#include "isoloss/conformance/subject/subject.h"

namespace isoloss::conformance {

// The float64 answer to a call of a loss function.
struct ExactLoss {
  std::vector<double> loss;  // one number, or one for each row that predicts
  double divisor = 1;
  double largest_logit = 0;  // in size, among the finite ones
  // For each logit: its gradient, and the sizes of the two parts whose difference that is.
  std::vector<double> gradient;
  std::vector<double> of_softmax;
  std::vector<double> of_labels;
};

// `inputs` are the "logits", "labels", "upstream" and "weight" that the worker drew. Throws c10::Error if they do not
// fit the case.
ExactLoss exact_loss(const LossCase& c, const Weights& inputs);

}  // namespace isoloss::conformance
