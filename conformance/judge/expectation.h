#pragma once

#include <optional>

#include "isoloss/conformance/oracle/oracle.h"
#include "isoloss/conformance/subject/subject.h"

namespace isoloss::conformance {

// The right answer for one step, from the weights that the subject held before it. Tolerances are absolute.
struct Expected {
  Weights before;
  Evaluation exact;
  double loss_tolerance = 0;
  double lr = 0;
  double clip = 1;  // the factor by which clipping shrinks the gradient
  Weights update;
  double update_tolerance = 0;    // on the L2 distance
  double gradient_tolerance = 0;  // relative
  double scale = 1;               // the fp16 factor after the step
  std::vector<double> own_rates;  // of the subject's optimizers, where the subject is its own reference
};

// Follows a case step by step, with the state that a right optimizer, schedule and scaler would have.
class Expectation {
 public:
  Expectation(const Case& c, const Declaration& declaration, Oracle& oracle);

  // Nothing if the step is ill-conditioned.
  std::optional<Expected> next(const Step& step, const Weights& before);

 private:
  void update_scale(bool overflowed);

  const Case& c_;
  const Declaration& declaration_;
  Oracle& oracle_;
  double lr_;
  double scale_;
  int clean_steps_ = 0;
  Weights velocity_;
  double velocity_tolerance_ = 0;
};

// The step that a run took from these weights, as the answer for another run. `again` is the same step in another
// order. Nothing if the two lie too far apart.
std::optional<Expected> expect_like(const Case& c, const Declaration& declaration, size_t step, const Weights& before,
                                    const StepTrace& right, const StepTrace& again);

// The relative error of one rounding.
double unit_rounding(Dtype dtype);

// How far two copies of the case's weights may lie apart through rounding alone.
double rounding_of(const Case& c, const Weights& weights);

}  // namespace isoloss::conformance
