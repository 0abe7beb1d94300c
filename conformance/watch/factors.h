// Between `backward` and the optimizer, a gradient is summed, averaged over ranks, unscaled and clipped. All of that is
// linear. So the gradient that the optimizer got is fitted to the passes' own gradients, and each coefficient is the
// factor that one pass was given on its way.
#pragma once

#include <string>
#include <vector>

#include "isoloss/conformance/trace/job.h"

namespace isoloss::conformance {

// One step of one optimizer, on all ranks.
struct FittedStep {
  std::vector<const Update*> ranks;
  std::vector<double> gradient;              // that the ranks got, joined; NaN where it is unknown or they disagree
  std::string problem;                       // why there are no factors
  std::vector<std::vector<double>> factors;  // by rank and pass
  bool is_even = false;                      // all passes have one factor
  double carried = 0;                        // the factor of the last step's gradient
  double tolerance = 0;                      // of the factors, relative
  std::vector<bool> unsynchronised;          // by parameter: the ranks' optimizers got different gradients
  double lost_to_rounding = 0;               // the error that a sum in 16 bits explains, if it is large
  bool may_be_clipped = false;               // by the script's own code, with a factor that cannot be seen
  size_t discarded = 0;                      // so many passes at the window's start do not belong to the step

  int step() const { return ranks.front()->step; }
  bool is_fitted() const { return problem.empty(); }
};

// Those that every rank of the job has reported.
std::vector<FittedStep> fit_steps(const Job& job);

}  // namespace isoloss::conformance
