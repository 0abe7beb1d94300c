#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/case/names.h"

namespace isoloss::conformance {

// What a judge compared. The first also stands for a subject that did not get as far as a result.
enum class Aspect : uint8_t { kSteps, kLoss, kUpdate, kReplicas, kOutputs, kForwards, kValue, kFinite };
template <>
inline constexpr std::array kNames<Aspect>{"steps",   "loss",     "update", "replicas",
                                           "outputs", "forwards", "value",  "finite"};

struct Judgement {
  enum class Outcome : uint8_t { kHolds, kFails, kInconclusive };

  Outcome outcome = Outcome::kHolds;
  // The first comparison that failed, or else the one that came nearest to its tolerance.
  std::string message;
  int step = 0;
  std::optional<double> expected;
  std::optional<double> observed;
  double error = 0;
  double tolerance = 0;
  Aspect aspect = Aspect::kSteps;
  std::string value;           // for Aspect::kValue: its name in the protocol,
  std::vector<double> values;  // and what it should have been
  int64_t index = 0;           // of a loss function: which number of that value was compared

  bool fails() const { return outcome == Outcome::kFails; }
  std::string quantity() const { return aspect == Aspect::kValue ? value : name_of(aspect); }
  double share_of_tolerance() const { return tolerance > 0 ? error / tolerance : 0; }
};

}  // namespace isoloss::conformance
