#pragma once

#include <cstdint>

#include "isoloss/kernels/rows.h"

namespace isoloss::kernels {

inline constexpr int64_t kIgnoredRow = -1;

// softmax(z) = exp(z - max) / sum. The two stay apart because max + log(sum) loses the sum when logits are huge.
struct SoftmaxState {
  float max = 0;
  float sum = 0;
};

// The arguments of the cross-entropy kernels on any back end. Every array has one entry for each row of the logits.
struct CrossEntropyArgs {
  Dtype dtype = Dtype::kFloat32;
  InputRows logits;
  // A class in [0, V), or kIgnoredRow: then the row is not read, and its loss and gradient are 0.
  const int64_t* targets = nullptr;
};

struct CrossEntropyGradient {
  // Of the logits' dtype and shape. Either the logits themselves or memory apart from them.
  OutputRows out;
  // A row gets the gradient of its loss times scale * row_scales[row], or times scale alone if row_scales is null.
  double scale = 1;
  const float* row_scales = nullptr;
};

}  // namespace isoloss::kernels
