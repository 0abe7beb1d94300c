
#include <fmt/format.h>

#include <algorithm>

#include "isoloss/conformance/commands/paths.h"
#include "isoloss/conformance/commands/subjects.h"
#include "isoloss/conformance/run/runner.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/conformance/subject/interruption.h"

namespace isoloss::commands {
namespace {

using conformance::LossProperty;
using reports::Result;

void run_properties(Run& run, const std::string& name, conformance::LossFunction& function,
                    std::vector<Result>& results) {
  const Arguments& arguments = run.arguments;
  conformance::Settings settings = arguments.settings;
  settings.on_finding = [&](const Result& finding) { run.announce(name, finding); };
  for (const LossProperty* property : conformance::selected_loss_properties(settings)) {
    run.progress.show("checking " + name, property->name);
    if (arguments.replayed_losses.empty()) results.push_back(check_loss(function, *property, settings));
    for (const ReplayedLoss& each : arguments.replayed_losses) {
      if (each.subject == name && each.property == property->name) {
        results.push_back(replay_loss(function, *property, settings, each.c));
      }
    }
  }
}

}  // namespace

void check_loss(Run& run, const std::string& name) {
  const Arguments& arguments = run.arguments;
  conformance::Worker worker(python_worker(arguments.python),
                             {.subject = name, .device = arguments.device, .is_loss = true});
  reports::SubjectInfo info{.name = name};
  std::vector<Result> results;
  try {
    run.progress.show_briefly("loading " + name);
    conformance::LossFunction function(worker, arguments.settings.timeout);
    info.versions = function.loaded().versions;
    run.print(reports::subject_text(info, run.style));
    run_properties(run, name, function, results);
    for (Result& result : results) run.secrets.hide(result);
    run.print(reports::verdicts_text(results, {.colour = run.style.colour, .verbose = true}));
  } catch (const conformance::LoadError& error) {
    complain_of(name, error, run);
    for (const LossProperty* property : conformance::selected_loss_properties(arguments.settings)) {
      results.push_back({.property = property->name, .message = error.what(), .details = error.details});
    }
  } catch (const conformance::Interrupted&) {
    run.add(info, results, worker.log());
    throw;
  }
  worker.stop();
  run.add(info, results, worker.log());
}

}  // namespace isoloss::commands
