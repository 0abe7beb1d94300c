#include "isoloss/conformance/run/settings.h"

#include <fnmatch.h>

#include <algorithm>

namespace isoloss::conformance {
namespace {

bool selects(const Settings& settings, const std::string& property) {
  const auto has = [&](const std::string& suite) { return property.starts_with(suite + "/"); };
  const auto matches = [&](const std::string& pattern) { return ::fnmatch(pattern.c_str(), property.c_str(), 0) == 0; };
  return (settings.suites.empty() || std::ranges::any_of(settings.suites, has)) &&
         (settings.properties.empty() || std::ranges::any_of(settings.properties, matches));
}

}  // namespace

std::vector<const Property*> selected_properties(const Settings& settings) {
  std::vector<const Property*> properties;
  for (const Suite& suite : all_suites()) {
    for (const Property& property : suite.properties) {
      if (selects(settings, property.name)) properties.push_back(&property);
    }
  }
  return properties;
}

std::vector<const LossProperty*> selected_loss_properties(const Settings& settings) {
  std::vector<const LossProperty*> properties;
  for (const LossProperty& property : kernel_properties()) {
    if (selects(settings, property.name)) properties.push_back(&property);
  }
  return properties;
}

const Property* property_named(const std::string& name) {
  for (const Suite& suite : all_suites()) {
    for (const Property& property : suite.properties) {
      if (property.name == name) return &property;
    }
  }
  return nullptr;
}

}  // namespace isoloss::conformance
