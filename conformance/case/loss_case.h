#pragma once

#include <cstdint>
#include <string>

#include "isoloss/conformance/case/case.h"

namespace isoloss::conformance {

// How the logits lie in memory. Far rows are more than 2^31 elements from the first to the last.
enum class Strides : uint8_t { kDense, kPadded, kEveryOther, kTransposed, kFar };
template <>
inline constexpr std::array kNames<Strides>{"dense", "padded", "every-other", "transposed", "far"};

// A case with more rows masks them ever more densely, and its sum may lose more to rounding.
inline constexpr int kFewRows = 64;

// One call of a loss function. The worker draws the values from the seed, and sends them back with the results.
struct LossCase {
  Dtype dtype = Dtype::kFp32;
  int rows = 2;
  int vocab = 8;
  int seed = 0;
  double spread = 1;  // the logits are normal, with this deviation around the centre
  double centre = 0;
  double masked = 0;      // the share of logits that are -inf; never the target's
  int ignored = 0;        // rows
  bool poisoned = false;  // those rows hold NaN
  Strides strides = Strides::kDense;
  double upstream = 1;
  int shards = 1;
  bool uneven_shards = false;
  // Each is passed as the keyword of its name, if it differs from the default here.
  bool weight = false;
  double label_smoothing = 0;
  double z_loss = 0;
  double softcap = 0;
  std::string reduction = "mean";
  int ignore_index = kNoTarget;
  bool shift = false;
  int normalizer = 0;

  int targets() const { return rows - static_cast<int>(shift) - ignored; }
  bool is_valid() const;
  bool operator==(const LossCase&) const = default;
};

}  // namespace isoloss::conformance
