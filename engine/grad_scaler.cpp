#include "isoloss/engine/grad_scaler.h"

#include <c10/util/Exception.h>

#include <cmath>
#include <limits>

namespace isoloss::engine {
namespace {

// The factor seeds an fp32 gradient and its inverse multiplies one, so both must be finite there.
bool is_usable(double scale) {
  return scale >= std::numeric_limits<float>::min() && scale <= std::numeric_limits<float>::max();
}

}  // namespace

GradScaler::GradScaler(const DynamicScaling& scaling) : scaling_(scaling) { restore({.scale = scaling.initial_scale}); }

GradScaler GradScaler::fixed(double scale) {
  return GradScaler({.initial_scale = scale, .growth_factor = 1, .backoff_factor = 1});
}

GradScaler GradScaler::dynamic(const DynamicScaling& scaling) {
  TORCH_CHECK_VALUE(std::isfinite(scaling.growth_factor) && scaling.growth_factor > 1,
                    "GradScaler: growth_factor must be finite and above 1, but is ", scaling.growth_factor);
  TORCH_CHECK_VALUE(scaling.backoff_factor > 0 && scaling.backoff_factor < 1,
                    "GradScaler: backoff_factor must be in (0, 1), but is ", scaling.backoff_factor);
  TORCH_CHECK_VALUE(scaling.growth_interval > 0, "GradScaler: growth_interval must be positive, but is ",
                    scaling.growth_interval);
  return GradScaler(scaling);
}

void GradScaler::update(bool overflowed) {
  if (!overflowed && ++state_.clean_steps < scaling_.growth_interval) return;
  const double next = state_.scale * (overflowed ? scaling_.backoff_factor : scaling_.growth_factor);
  state_ = {.scale = is_usable(next) ? next : state_.scale};
}

void GradScaler::restore(const State& state) {
  TORCH_CHECK_VALUE(is_usable(state.scale), "GradScaler: the scale must be positive and in the range of fp32, but is ",
                    state.scale);
  state_ = state;
}

}  // namespace isoloss::engine
