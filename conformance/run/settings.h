#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/oracle/model_oracle.h"
#include "isoloss/conformance/suites/kernel.h"
#include "isoloss/conformance/suites/suites.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

// The causes that have been confirmed for a subject, each as its faults, with its repro script.
using Explained = std::map<std::vector<std::string>, std::string>;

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
  std::function<void(const reports::Result&)> on_finding;  // called as soon as one is confirmed
};

// The properties that the settings' suites and patterns ask for: of the training suites, and of the kernel suite.
std::vector<const Property*> selected_properties(const Settings& settings);
std::vector<const LossProperty*> selected_loss_properties(const Settings& settings);

// Null if the training suites have none.
const Property* property_named(const std::string& name);

}  // namespace isoloss::conformance
