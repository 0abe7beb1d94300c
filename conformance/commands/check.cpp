#include "isoloss/conformance/commands/commands.h"

#include <fmt/format.h>

#include <algorithm>

#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/run.h"
#include "isoloss/conformance/commands/subjects.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/reports/options.h"

namespace isoloss::commands {
namespace {

// The names of those that the settings select, among the suites that the arguments have a subject for.
std::vector<std::string> property_names(const Arguments& arguments, const conformance::Settings& settings) {
  std::vector<std::string> names;
  for (const auto* property : conformance::selected_properties(settings)) {
    if (!arguments.subjects.empty()) names.push_back(property->name);
  }
  for (const auto* property : conformance::selected_loss_properties(settings)) {
    if (!arguments.losses.empty()) names.push_back(property->name);
  }
  return names;
}

// The kernel suite is for loss functions. The engine's is our own op, which stands in for it when the suite is asked
// for.
void route_kernel_suite(Arguments& arguments) {
  const conformance::Settings& settings = arguments.settings;
  const bool is_asked =
      std::ranges::count(settings.suites, conformance::kKernelSuite) > 0 ||
      std::ranges::any_of(settings.properties, [](const auto& p) { return p.starts_with("kernel/"); });
  if (!is_asked || arguments.subjects.empty()) return;
  const bool has_engine = std::ranges::count(arguments.subjects, "engine") > 0;
  if (has_engine) arguments.losses = {"cross_entropy"};
  if (!conformance::selected_properties(settings).empty()) return;
  if (!has_engine)
    throw UsageError("the kernel suite is for a loss function; run `isoloss check-loss FILE.py:FUNCTION`");
  arguments.subjects.clear();
}

void validate(const Arguments& arguments) {
  std::vector<std::string> suites;
  std::ranges::transform(conformance::all_suites(), std::back_inserter(suites), &conformance::Suite::name);
  suites.emplace_back(conformance::kKernelSuite);
  for (const std::string& suite : arguments.settings.suites) {
    if (std::ranges::count(suites, suite) == 0) {
      throw UsageError(fmt::format("unknown suite '{}'; give one of {}", suite, fmt::join(suites, ", ")));
    }
  }
  for (const std::string& pattern : arguments.settings.properties) {
    if (property_names(arguments, {arguments.settings.suites, {pattern}}).empty()) {
      throw UsageError(
          fmt::format("--property: nothing matches '{}'; `isoloss list --verbose` has the names", pattern));
    }
  }
  for (const std::string& option : arguments.options) {
    if (option.find('=') == std::string::npos)
      throw UsageError(fmt::format("--option: write KEY=VALUE, not '{}'", option));
    if (option.find(reports::kHidden) != std::string::npos) {
      throw UsageError(fmt::format("the option '{}' held a secret, which was not stored; give it again with --option",
                                   reports::key_of(option)));
    }
  }
  if (arguments.model.empty() && arguments.replayed.empty() &&
      (arguments.real_weights || arguments.trust_remote_code)) {
    throw UsageError(
        fmt::format("{} requires --model", arguments.real_weights ? "--real-weights" : "--trust-remote-code"));
  }
  if (arguments.is_sweep() && arguments.real_weights) {
    throw UsageError("--real-weights: give --model a hub id or a folder, not all");
  }
  if ((arguments.objective == "own" || !arguments.data.empty()) &&
      arguments.settings.reduction == conformance::Reduction::kBatchMean)
    throw UsageError("--reduction batch-mean depends on the split, so it cannot go with --objective own or --data");
  if (!arguments.data.empty() && !arguments.model.empty())
    throw UsageError("--data: leave out --model, and let the function return its model's builder as a third value");
  check_file_of(arguments.data, arguments.folder);
  for (const auto* names : {&arguments.subjects, &arguments.losses}) {
    for (const std::string& name : *names) check_file_of(name, arguments.folder);
  }
}

// Hundreds of architectures leave time for little but the plainest question about each.
conformance::Settings for_sweep(conformance::Settings settings) {
  if (settings.suites.empty() && settings.properties.empty()) {
    settings.properties = {"accumulation/equal-tokens-*", "accumulation/uneven-tokens-*"};
  }
  settings.cases = settings.cases.value_or(1);
  settings.shrink_time = {};
  settings.diagnose = false;
  return settings;
}

}  // namespace

reports::ExitStatus run_check(Arguments arguments) {
  route_kernel_suite(arguments);
  validate(arguments);
  if (arguments.is_sweep()) arguments.settings = for_sweep(arguments.settings);
  if (arguments.dry_run) {
    fmt::print("{}\n", fmt::join(property_names(arguments, arguments.settings), "\n"));
    return reports::kNothingUnexpected;
  }
  Run run(arguments);
  if (arguments.is_sweep()) run.closing_text = [&] { return reports::models_text(run.report); };
  return run.perform([&] {
    if (!arguments.subjects.empty()) check_subjects(run);
    for (const std::string& name : arguments.losses) check_loss(run, name);
  });
}

}  // namespace isoloss::commands
