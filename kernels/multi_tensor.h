#pragma once

#include <cfloat>
#include <cstdint>
#include <span>

#include "isoloss/kernels/portable.h"
#include "isoloss/kernels/queue.h"
#include "isoloss/kernels/rows.h"

// The kernels on lists of tensors, and the grad scaler's. The lists are in host memory; all else is the back end's.
namespace isoloss::kernels {

// Adjacent elements, and the elements that are written from them. They are the same or lie apart.
struct Run {
  void* destination = nullptr;
  const void* source = nullptr;
  int64_t size = 0;
  Dtype destination_dtype = Dtype::kFloat32;
  Dtype source_dtype = Dtype::kFloat32;
};

// Runs are cut at fixed places, whatever the thread count, so that sums are always added in the same order.
inline constexpr int64_t kChunkSize = 16384;

ISOLOSS_PORTABLE int64_t chunks_in(int64_t size) { return (size + kChunkSize - 1) / kChunkSize; }

// The product of a number that the host knows and, unless it is null, one that it need not wait for.
struct Factor {
  float known = 1;
  const float* stored = nullptr;

  ISOLOSS_PORTABLE float value() const { return stored ? known * *stored : known; }
};

struct ScalerArgs {
  float* scale = nullptr;
  int32_t* clean_steps = nullptr;
  const bool* non_finite = nullptr;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
};

// The scale and its inverse both multiply fp32 gradients, so it stays among the normal numbers.
ISOLOSS_PORTABLE void advance_scaler(const ScalerArgs& args) {
  if (!*args.non_finite && ++*args.clean_steps < args.growth_interval) return;
  const double next = *args.scale * (*args.non_finite ? args.backoff_factor : args.growth_factor);
  if (next >= FLT_MIN && next <= FLT_MAX) *args.scale = static_cast<float>(next);
  *args.clean_steps = 0;
}

struct MultiTensorKernels {
  // Multiplies each destination in place: one read and one write, or only the read if the factor is 1. Squares of fp32
  // numbers cannot overflow a double, so their sum is finite exactly if the elements are. `scratch` has room for one
  // number a chunk.
  void (*unscale_check_norm)(std::span<const Run>, Factor, double* scratch, double* sum_of_squares, const Queue&);
  // destination = factor * source, plus the destination if `accumulate`. Otherwise the destination is never read.
  void (*scale_accumulate)(std::span<const Run>, Factor, bool accumulate, const Queue&);
  void (*update_scale)(const ScalerArgs&, const Queue&);
};

}  // namespace isoloss::kernels
