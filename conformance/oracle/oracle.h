#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "isoloss/conformance/objectives/objectives.h"
#include "isoloss/conformance/subject/subject.h"

namespace isoloss::conformance {

enum class Arithmetic : uint8_t {
  kExact,    // float64
  kSubject,  // the subject's dtype, to measure how much rounding matters in this case
};

struct Evaluation {
  double loss = 0;
  PerMicroBatch loss_sums;
  Weights gradient;
};

// The oracle could not answer, through no fault of the subject.
class OracleError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The source of right answers.
class Oracle {
 public:
  virtual ~Oracle() = default;
  virtual Weights initial_weights(const Case& c) = 0;
  // The loss sum(shares * loss_sums) over the step's micro-batches, and its gradient, computed without a split. The
  // weights are first rounded to the case's dtype, as they are for the subject's forward pass.
  virtual Evaluation evaluate(const Case& c, const Weights& weights, const Step& step, const PerMicroBatch& shares,
                              Arithmetic arithmetic) = 0;
};

// The oracle of the case model: reference/.
class ReferenceOracle : public Oracle {
 public:
  ReferenceOracle();
  Weights initial_weights(const Case& c) override;
  Evaluation evaluate(const Case& c, const Weights& weights, const Step& step, const PerMicroBatch& shares,
                      Arithmetic arithmetic) override;
};

}  // namespace isoloss::conformance
