
#include <fmt/format.h>

#include <algorithm>

#include "isoloss/conformance/commands/commands.h"
#include "isoloss/conformance/commands/paths.h"
#include "isoloss/conformance/commands/project_file.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/conformance/subject/protocol.h"
#include "isoloss/reports/files.h"
#include "isoloss/reports/formats.h"
#include "isoloss/reports/options.h"
#include "isoloss/reports/secrets.h"

namespace isoloss::commands {
namespace {

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::count(names, name) == 0) names.push_back(name);
}

void add_counterexample(const reports::Result& result, const std::string& place, Arguments& arguments) try {
  const std::string& case_json = result.counterexample->case_json;
  if (std::ranges::count(conformance::kernel_properties(), result.property, &conformance::LossProperty::name) > 0) {
    arguments.replayed_losses.push_back({result.subject, result.property, conformance::loss_case_from_json(case_json)});
    return add_once(arguments.losses, result.subject);
  }
  const conformance::Property* property = conformance::property_named(result.property);
  if (property == nullptr)
    throw reports::InputError(fmt::format("{}.property: this release has no '{}'", place, result.property));
  const conformance::Case c = conformance::case_from_json(case_json);
  if (c.pipeline.has_value() != result.property.starts_with("pipeline/") || c.model.name != result.model ||
      !property->scenario.covers(c))
    throw conformance::ProtocolError("it is no case of this property and model");
  arguments.replayed.push_back({result.subject, result.variant, result.model, {property, c}});
  add_once(arguments.subjects, result.subject);
  if (!result.model.empty()) arguments.model = result.model;
  if (c.world_size() > arguments.settings.max_world.value_or(4)) arguments.settings.max_world = c.world_size();
} catch (const conformance::ProtocolError& error) {
  throw reports::InputError(fmt::format("{}.counterexample.case: {}", place, error.what()));
}

// An option on the command line replaces the report's. One whose secret the report left out is read from the settings
// again, if it came from there.
void restore_options(const reports::Invocation& invocation, Arguments& arguments) {
  std::vector<std::string> given;
  for (const std::string& option : arguments.options) given.push_back(Move{{}, arguments.folder}.option(option));
  const std::filesystem::path file = invocation.options_file;
  arguments.has_options_from_settings = !file.empty() && given.empty();
  arguments.options.clear();
  for (std::string option : invocation.options) {
    const std::string key = reports::key_of(option);
    if (std::ranges::count(given, key, reports::key_of) > 0) continue;
    const bool is_hidden = option.find(reports::kHidden) != std::string::npos;
    for (const std::string& original : is_hidden ? options_in(file) : std::vector<std::string>()) {
      if (reports::key_of(original) == key) option = Move{file.parent_path(), arguments.folder}.option(original);
    }
    arguments.options.push_back(option);
  }
  arguments.options.insert(arguments.options.end(), given.begin(), given.end());
  if (arguments.has_options_from_settings) arguments.settings_file = file;
}

}  // namespace

reports::ExitStatus run_replay(const std::string& file, Arguments& arguments, bool has_timeout) {
  const reports::Report report = reports::read_report(file);
  conformance::Settings& settings = arguments.settings;
  for (size_t i = 0; i < report.results.size(); ++i) {
    const reports::Result& result = report.results[i];
    if (result.counterexample) add_counterexample(result, fmt::format("{}: .results[{}]", file, i), arguments);
  }
  if (arguments.subjects.empty() && arguments.losses.empty()) {
    fmt::print(stderr, "isoloss: the report has no counterexample, so there is nothing to replay\n");
    return reports::kNotChecked;
  }

  const reports::Invocation& invocation = report.invocation;
  if (arguments.python.empty()) arguments.python = invocation.python;
  if (!has_timeout && invocation.timeout > 0 && invocation.timeout <= 1e6)
    settings.timeout = conformance::Seconds(invocation.timeout);
  arguments.device = invocation.device;
  arguments.objective = invocation.objective;
  arguments.data = invocation.data;
  arguments.replayed_report = file;
  arguments.folder = invocation.folder;
  restore_options(invocation, arguments);
  arguments.real_weights = invocation.real_weights;
  settings.seed = report.seed;
  settings.shrink_time = {};
  return run_check(arguments);
}

}  // namespace isoloss::commands
