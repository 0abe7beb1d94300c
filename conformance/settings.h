#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/subject.h"

namespace isoloss::conformance {

// A subject that always runs out of time must not cost a time-out for every property.
inline constexpr int kMostTimeouts = 4;

// The user's own model, in the place of the case model.
struct CustomModel {
  std::string name;
  bool is_sampled = false;  // only some of its weights are reported, so no later step can start from them
};

struct Settings {
  std::vector<std::string> suites;      // all of them if empty
  std::vector<std::string> properties;  // shell patterns; all of them if empty
  uint64_t seed = 1;
  std::optional<int> cases;
  Seconds timeout{60};
  std::optional<int> max_world;
  std::optional<Reduction> reduction;
  std::optional<CustomModel> model;
  Seconds shrink_time{5};  // for each failure
  bool diagnose = true;
};

}  // namespace isoloss::conformance
