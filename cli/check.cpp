#include "check.h"

#include <fmt/format.h>

#include <algorithm>

#include "check_loss.h"
#include "isoloss/conformance/interruption.h"
#include "isoloss/conformance/kernel/loss_runner.h"
#include "isoloss/conformance/scratch.h"
#include "isoloss/conformance/worker/model_oracle.h"
#include "python.h"
#include "run.h"
#include "subjects.h"
#include "usage_error.h"

namespace isoloss::cli {
namespace {

using reports::Result;

constexpr const char* kEveryModel = "all";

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
  }
  if (arguments.model.empty() && arguments.replayed.empty() &&
      (arguments.real_weights || arguments.trust_remote_code)) {
    throw UsageError(
        fmt::format("{} requires --model", arguments.real_weights ? "--real-weights" : "--trust-remote-code"));
  }
  if (arguments.model == kEveryModel && arguments.real_weights) {
    throw UsageError("--real-weights: give --model a hub id or a folder, not all");
  }
  for (const auto* names : {&arguments.subjects, &arguments.losses}) std::ranges::for_each(*names, check_file_of);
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

// The training suites on each subject.
class Check {
 public:
  explicit Check(Run& run)
      : run_(run),
        arguments_(run.arguments),
        is_sweep_(arguments_.model == kEveryModel),
        settings_(is_sweep_ ? for_sweep(arguments_.settings) : arguments_.settings) {}

  void check_all() {
    std::optional<conformance::ModelSource> models;
    if (!arguments_.model.empty()) {
      models = {model_folder_.emplace().path(), arguments_.real_weights, arguments_.trust_remote_code};
      model_oracle_.emplace(python_worker(arguments_.python), *models, settings_.timeout);
    }
    for (NamedSubject& subject : find_subjects(arguments_, models, run_.progress)) check_subject(subject);
  }

 private:
  void check_subject(NamedSubject& subject) {
    load(subject, run_.progress);
    reports::SubjectInfo info{.name = subject.name};
    std::vector<Result> results;
    if (subject.error) results = unjudged({.message = subject.error->what(), .details = subject.error->details});
    const auto finish = [&] {
      subject.worker->stop();
      run_.add(info, std::move(results), subject.worker->log());
    };
    try {
      if (subject.loaded) check_variants(*subject.loaded, info, results);
    } catch (const conformance::Interrupted&) {
      finish();
      throw;
    }
    finish();
  }

  void check_variants(const conformance::LoadedSubject& loaded, reports::SubjectInfo& info,
                      std::vector<Result>& results) {
    info.versions = loaded.versions;
    info.notes = loaded.notes;
    run_.print(reports::subject_text(info, run_.style));
    for (const auto& variant : loaded.variants) {
      for (const std::string& model : models_for(info.name, *variant)) {
        const std::vector<Result> verdicts =
            model.empty() ? check_variant(info.name, *variant, oracle_, settings_) : check_model(info, *variant, model);
        run_.print(is_sweep_ ? reports::model_row(verdicts, run_.style) : reports::verdicts_text(verdicts, run_.style));
        std::ranges::copy(verdicts, std::back_inserter(results));
        conformance::throw_if_interrupted();
      }
    }
  }

  // The one empty name stands for the case model.
  std::vector<std::string> models_for(const std::string& name, const conformance::Subject& variant) {
    if (arguments_.replayed.empty()) return is_sweep_ ? model_oracle_->architectures() : std::vector{arguments_.model};
    std::vector<std::string> models;
    for (const Replayed& each : arguments_.replayed) {
      if (each.subject == name && each.variant == variant.declaration().variant &&
          std::ranges::count(models, each.model) == 0)
        models.push_back(each.model);
    }
    return models;
  }

  std::vector<Result> unjudged(Result result) const {
    std::vector<Result> results;
    for (const conformance::Property* property : conformance::selected_properties(settings_)) {
      result.property = property->name;
      results.push_back(result);
    }
    return results;
  }

  std::vector<Result> check_variant(const std::string& name, conformance::Subject& variant, conformance::Oracle& oracle,
                                    conformance::Settings settings) {
    const std::string& label = variant.declaration().variant;
    const std::string title = label.empty() ? name : fmt::format("{} [{}]", name, label);
    const auto show = [&](const std::string& suite, const std::string& detail) {
      run_.progress.show(fmt::format("checking {}: {}", title, suite),
                         settings.model ? settings.model->name + ": " + detail : detail);
    };
    if (arguments_.replayed.empty()) return conformance::check(variant, oracle, settings, show);
    std::vector<conformance::Counterexample> counterexamples;
    for (const Replayed& each : arguments_.replayed) {
      if (each.subject != name || each.variant != label || each.model != (settings.model ? settings.model->name : ""))
        continue;
      counterexamples.push_back(each.counterexample);
      if (!each.counterexample.c.evaluate) settings.reduction = each.counterexample.c.reduction;
    }
    return conformance::replay(variant, oracle, settings, counterexamples, show);
  }

  std::vector<Result> check_model(reports::SubjectInfo& info, conformance::Subject& variant, const std::string& model) {
    using Status = conformance::Observation::Status;
    const conformance::Declaration& declaration = variant.declaration();
    run_.progress.show_briefly("building " + model);
    const conformance::ModelOracle::Prepared prepared = model_oracle_->prepare(model, declaration.model);
    const conformance::Observation& observed = prepared.observed;
    if (observed.status == Status::kError && !is_sweep_) throw UsageError("--model: " + observed.message);
    if (observed.status != Status::kCompleted) {
      return unjudged({.variant = declaration.variant,
                       .model = model,
                       .reduction = name_of(settings_.reduction.value_or(declaration.reduction)),
                       .verdict = observed.status == Status::kUnsupported ? reports::Verdict::kUnsupported
                                                                          : reports::Verdict::kError,
                       .message = observed.message,
                       .details = observed.details});
    }
    if (!is_sweep_ && std::ranges::count(info.notes, prepared.note) == 0) {
      info.notes.push_back(prepared.note);
      run_.print(reports::note_text(prepared.note));
    }
    conformance::Settings settings = settings_;
    settings.model = prepared.model;
    // A model too large to report whole takes a second or more a case.
    if (prepared.model.is_sampled) settings.cases = settings.cases.value_or(1);
    return check_variant(info.name, variant, *model_oracle_, settings);
  }

  Run& run_;
  const Arguments& arguments_;
  bool is_sweep_;
  conformance::Settings settings_;
  conformance::ReferenceOracle oracle_;
  std::optional<conformance::Scratch> model_folder_;
  std::optional<conformance::ModelOracle> model_oracle_;
};

}  // namespace

reports::ExitStatus run_check(Arguments arguments) {
  route_kernel_suite(arguments);
  validate(arguments);
  const bool is_sweep = arguments.model == kEveryModel;
  if (arguments.dry_run) {
    const auto names = property_names(arguments, is_sweep ? for_sweep(arguments.settings) : arguments.settings);
    fmt::print("{}\n", fmt::join(names, "\n"));
    return reports::kNothingUnexpected;
  }
  Run run(arguments);
  if (is_sweep) run.closing_text = [&] { return reports::models_text(run.report); };
  return run.perform([&] {
    if (!arguments.subjects.empty()) Check(run).check_all();
    for (const std::string& name : arguments.losses) check_loss(run, name);
  });
}

}  // namespace isoloss::cli
