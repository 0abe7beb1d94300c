#pragma once

#include <functional>
#include <string>
#include <vector>

#include "isoloss/conformance/generate/generators.h"
#include "isoloss/conformance/judge/judges.h"

namespace isoloss::conformance {

// The axis along which a suite splits the batch.
struct Axis {
  std::string suite;
  std::function<std::optional<std::string>(const Declaration&)> lacks;
  std::function<Shape(const Declaration&)> draw;  // a world size and an accumulation count
  std::function<bool(const Case&)> covers;
};

// A loss property and an update property for each edge of a split: equal counts, uneven counts, an empty micro-batch,
// a short last window, several steps, any mixture of them, and thousands of targets. Then those of a step without a
// target.
std::vector<Property> split_properties(const Axis& axis);

// The scenario that mixes all edges, and so covers every case on the axis.
Scenario any_split(const Axis& axis);

}  // namespace isoloss::conformance
