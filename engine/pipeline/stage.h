#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "isoloss/engine/means.h"

namespace isoloss::engine {

// One micro-batch's dense tensors by name, of any dtype, shape and strides.
using Values = std::map<std::string, at::Tensor>;

// The part of the model that one rank runs.
struct Stage {
  std::string name;                 // appears in errors, and may be empty
  std::vector<std::string> reads;   // inputs, and values that any earlier stage writes
  std::vector<std::string> writes;  // names that no other stage writes and no input has
  // Gets exactly `reads` and returns exactly `writes`. It communicates only along the groups of `Axes`.
  std::function<Values(const Values&)> forward;
  bool checkpoint = false;  // keep only what the stage reads, and run `forward` again for the backward pass
  // Parameters of this stage's optimizer that are one weight with those of the same name in other stages.
  Values tied;
  // State that the optimizer does not hold. It starts from the first replica's values.
  std::vector<at::Tensor> buffers;
};

// The loss function. It runs on the last rank, and the other ranks may leave it empty.
struct Objective {
  std::vector<std::string> reads;  // inputs, and values that any stage writes
  // One micro-batch's unscaled losses. A window of one unnamed term calls it `kOnlyTerm`.
  std::function<Losses(const Values&)> losses;
};

}  // namespace isoloss::engine
