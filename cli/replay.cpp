#include "replay.h"

#include <fmt/format.h>

#include <algorithm>

#include "isoloss/conformance/protocol.h"
#include "isoloss/reports/input.h"
#include "isoloss/reports/json.h"

namespace isoloss::cli {
namespace {

Replayed replayed_of(const reports::Result& result, const reports::Counterexample& counterexample,
                     const std::string& place) {
  const conformance::Property* property = conformance::property_named(result.property);
  if (property == nullptr)
    throw reports::InputError(fmt::format("{}.property: this release has no '{}'", place, result.property));
  try {
    const conformance::Case c = conformance::case_from_json(counterexample.case_json);
    if (c.pipeline.has_value() != result.property.starts_with("pipeline/") || c.model.name != result.model ||
        !property->scenario.covers(c))
      throw conformance::ProtocolError("it is no case of this property and model");
    return {result.subject, result.variant, result.model, {property, c}};
  } catch (const conformance::ProtocolError& error) {
    throw reports::InputError(fmt::format("{}.counterexample.case: {}", place, error.what()));
  }
}

}  // namespace

reports::ExitStatus run_replay(const std::string& file, CheckArguments arguments, bool has_timeout) {
  const reports::Report report = reports::read_report(file);
  conformance::Settings& settings = arguments.settings;
  for (size_t i = 0; i < report.results.size(); ++i) {
    const reports::Result& result = report.results[i];
    if (!result.counterexample) continue;
    const Replayed& added = arguments.replayed.emplace_back(
        replayed_of(result, *result.counterexample, fmt::format("{}: .results[{}]", file, i)));
    if (std::ranges::count(arguments.subjects, result.subject) == 0) arguments.subjects.push_back(result.subject);
    if (!result.model.empty()) arguments.model = result.model;
    if (added.counterexample.c.world_size() > settings.max_world.value_or(4))
      settings.max_world = added.counterexample.c.world_size();
  }
  if (arguments.replayed.empty()) {
    fmt::print(stderr, "isoloss: the report has no counterexample, so there is nothing to replay\n");
    return reports::kNotChecked;
  }

  const reports::Invocation& invocation = report.invocation;
  if (arguments.python.empty()) arguments.python = invocation.python;
  if (!has_timeout && invocation.timeout > 0 && invocation.timeout <= 1e6)
    settings.timeout = conformance::Seconds(invocation.timeout);
  arguments.device = invocation.device;
  arguments.options = invocation.options;
  arguments.real_weights = invocation.real_weights;
  settings.seed = report.seed;
  settings.shrink_time = {};
  return run_check(arguments);
}

}  // namespace isoloss::cli
