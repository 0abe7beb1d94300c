#pragma once

#include <functional>
#include <string>
#include <vector>

#include "isoloss/conformance/judge/loss_trial.h"

namespace isoloss::conformance {

inline constexpr const char* kKernelSuite = "kernel";
inline constexpr const char* kKernelSummary = "A loss function against float64, with `isoloss check-loss`";

// What must hold for every case that `draw` gives.
struct LossProperty {
  std::string name;
  std::string claim;
  std::function<void(LossCase&)> draw;  // edits an ordinary case, with the functions of draw.h
  LossAspect aspect = LossAspect::kBoth;
  std::string keyword;    // that the function must take
  bool is_ours = false;   // only isoloss's own ops promise this
  bool is_large = false;  // so it gets one case for each dtype
};

const std::vector<LossProperty>& kernel_properties();

LossCase draw_loss_case(const LossProperty& property);

}  // namespace isoloss::conformance
