#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/oracle.h"
#include "isoloss/conformance/property.h"
#include "isoloss/conformance/subject.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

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
};

using ShowProgress = std::function<void(const std::string& suite, const std::string& detail)>;

std::vector<const Property*> selected_properties(const Settings& settings);

// Draws cases, runs them on the subject and judges them. Gives one result for each selected property, with the
// subject's name left for the caller to fill in.
std::vector<reports::Result> check(Subject& subject, Oracle& oracle, const Settings& settings,
                                   const ShowProgress& show_progress = {});

}  // namespace isoloss::conformance
