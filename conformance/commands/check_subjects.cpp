#include <fmt/format.h>

#include <algorithm>
#include <mutex>

#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/paths.h"
#include "isoloss/conformance/commands/subjects.h"
#include "isoloss/conformance/objectives/objectives.h"
#include "isoloss/conformance/oracle/model_oracle.h"
#include "isoloss/conformance/run/runner.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/conformance/subject/interruption.h"
#include "isoloss/conformance/subject/process.h"

namespace isoloss::commands {
namespace {

using reports::Result;
using reports::Verdict;

class Check {
 public:
  explicit Check(Run& run) : run_(run), arguments_(run.arguments), settings_(arguments_.settings) {}

  void check_all() {
    std::optional<conformance::ModelSource> models;
    if (!arguments_.model.empty()) {
      models = {model_folder_.emplace().path(), arguments_.real_weights, arguments_.trust_remote_code};
      model_oracle_.emplace(python_worker(arguments_.python, arguments_.folder), *models, settings_.timeout);
    }
    for (NamedSubject& subject : find_subjects(run_, models)) check_subject(subject);
  }

 private:
  void check_subject(NamedSubject& subject) {
    load(subject, run_);
    subject_ = &subject;
    explained_.clear();
    reports::SubjectInfo info{.name = subject.name};
    std::vector<Result> results;
    if (subject.error)
      results = unjudged(settings_, {.message = subject.error->what(), .details = subject.error->details});
    const auto finish = [&] {
      subject.worker->stop();
      if (subject.twin) subject.twin->stop();
      run_.add(info, std::move(results), subject.worker->log() + (subject.twin ? subject.twin->log() : ""));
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
    for (std::string& note : info.notes) run_.secrets.hide(note);
    run_.print(reports::subject_text(info, run_.style));
    for (const auto& [variant, settings] : plan_variants(loaded, arguments_)) {
      for (const std::string& model : models_for(info.name, *variant)) {
        std::vector<Result> verdicts = model.empty() ? check_variant(info.name, *variant, oracle_, settings)
                                                     : check_model(info, *variant, model, settings);
        for (Result& result : verdicts) run_.secrets.hide(result);
        run_.print(arguments_.is_sweep() ? reports::model_row(verdicts, run_.style)
                                         : reports::verdicts_text(verdicts, run_.style));
        std::ranges::copy(verdicts, std::back_inserter(results));
        conformance::throw_if_interrupted();
      }
    }
  }

  // The one empty name stands for the case model.
  std::vector<std::string> models_for(const std::string& name, const conformance::Subject& variant) {
    if (arguments_.replayed.empty())
      return arguments_.is_sweep() ? model_oracle_->architectures() : std::vector{arguments_.model};
    std::vector<std::string> models;
    for (const Replayed& each : arguments_.replayed) {
      if (each.subject == name && each.variant == variant.declaration().variant &&
          std::ranges::count(models, each.model) == 0)
        models.push_back(each.model);
    }
    return models;
  }

  static std::vector<Result> unjudged(const conformance::Settings& settings, Result result) {
    std::vector<Result> results;
    for (const conformance::Property* property : conformance::selected_properties(settings)) {
      result.property = property->name;
      results.push_back(result);
    }
    return results;
  }

  std::vector<Result> check_variant(const std::string& name, conformance::Subject& variant, conformance::Oracle& oracle,
                                    conformance::Settings settings) {
    const std::string& label = variant.declaration().variant;
    const std::string title = label.empty() ? name : fmt::format("{} [{}]", name, label);
    std::mutex output;
    const auto show = [&](const std::string& suite, const std::string& detail) {
      const std::scoped_lock lock(output);
      run_.progress.show(fmt::format("checking {}: {}", title, suite),
                         settings.model ? settings.model->name + ": " + detail : detail);
    };
    settings.on_finding = [&](const Result& finding) {
      const std::scoped_lock lock(output);
      if (!arguments_.is_sweep()) run_.announce(name, finding);
    };
    // The variants of a user's function, and the models of a sweep, are different code.
    conformance::Shared shared{.explained =
                                   variant.declaration().is_adapter && !settings.model ? &explained_ : nullptr};
    for (const auto& twin : subject_->loaded_twin.variants) {
      if (twin->declaration().variant == label) shared.twin = twin.get();
    }
    if (arguments_.replayed.empty()) return conformance::check(variant, oracle, settings, show, shared);
    std::vector<conformance::Counterexample> counterexamples;
    for (const Replayed& each : arguments_.replayed) {
      if (each.subject != name || each.variant != label || each.model != (settings.model ? settings.model->name : ""))
        continue;
      counterexamples.push_back(each.counterexample);
      if (!each.counterexample.c.evaluate) settings.reduction = each.counterexample.c.reduction;
    }
    return conformance::replay(variant, oracle, settings, counterexamples, show);
  }

  std::vector<Result> check_model(reports::SubjectInfo& info, conformance::Subject& variant, const std::string& model,
                                  conformance::Settings settings) {
    using Status = conformance::Trace::Status;
    const conformance::Declaration& declaration = variant.declaration();
    run_.progress.show_briefly("building " + model);
    const conformance::ModelOracle::Prepared prepared =
        model_oracle_->prepare(model, declaration.scores_answers ? "scores" : declaration.model);
    const conformance::Trace& observed = prepared.observed;
    if (observed.status == Status::kError && !arguments_.is_sweep()) throw UsageError("--model: " + observed.message);
    if (observed.status != Status::kCompleted) {
      return unjudged(settings, {.variant = declaration.variant,
                                 .model = model,
                                 .reduction = name_of(settings_.reduction.value_or(declaration.reduction)),
                                 .verdict = observed.status == Status::kUnsupported ? not_checked() : Verdict::kError,
                                 .message = observed.message,
                                 .details = observed.details});
    }
    if (!arguments_.is_sweep() && std::ranges::count(info.notes, prepared.note) == 0) {
      info.notes.push_back(prepared.note);
      run_.print(reports::note_text(prepared.note));
    }
    settings.model = prepared.model;
    // A model too large to report whole takes a second or more a case.
    if (prepared.model.is_sampled) settings.cases = settings.cases.value_or(1);
    std::vector<Result> results = check_variant(info.name, variant, *model_oracle_, settings);
    const bool is_declined =
        std::ranges::count(results, Verdict::kUnsupported, &Result::verdict) == std::ssize(results);
    const bool is_coupled = conformance::record_of(prepared.model.objective).is_coupled;
    for (Result& result : results) {
      const bool has_no_answer = is_coupled && result.property.starts_with("state/evaluation");
      if (is_declined && !has_no_answer && !conformance::property_named(result.property)->scenario.lacks(declaration))
        result.verdict = not_checked();
    }
    return results;
  }

  // A model that the user named must not hide behind what another subject or variant passes. A sweep names none.
  Verdict not_checked() const { return arguments_.is_sweep() ? Verdict::kUnsupported : Verdict::kError; }

  Run& run_;
  const Arguments& arguments_;
  const conformance::Settings& settings_;
  const NamedSubject* subject_ = nullptr;
  conformance::Explained explained_;
  conformance::ReferenceOracle oracle_;
  std::optional<conformance::Scratch> model_folder_;
  std::optional<conformance::ModelOracle> model_oracle_;
};

using conformance::Declaration;

// Leaves them all if none fits, so that the run says why.
void prefer(std::vector<PlannedVariant>& plan, bool (*fits)(const Declaration&)) {
  const auto misfits = [&](const PlannedVariant& each) { return !fits(each.variant->declaration()); };
  if (!std::ranges::all_of(plan, misfits)) std::erase_if(plan, misfits);
}

// Returns whether any of the selected properties is left.
bool narrow(conformance::Settings& settings, const std::vector<std::string>& focus) {
  const std::vector<const conformance::Property*> selected = conformance::selected_properties(settings);
  settings.properties.clear();
  for (const conformance::Property* property : conformance::selected_properties({.properties = focus})) {
    if (std::ranges::count(selected, property) > 0) settings.properties.push_back(property->name);
  }
  return !settings.properties.empty();
}

}  // namespace

void check_subjects(Run& run) { Check(run).check_all(); }

std::vector<PlannedVariant> plan_variants(const conformance::LoadedSubject& subject, const Arguments& arguments) {
  const bool is_named = !arguments.variants.empty() || !arguments.replayed.empty();
  std::vector<PlannedVariant> plan;
  for (const auto& variant : subject.variants) {
    conformance::Settings settings = arguments.settings;
    const std::vector<std::string>& focus = variant->declaration().focus;
    if (is_named || focus.empty() || narrow(settings, focus)) plan.push_back({variant.get(), settings});
  }
  if (is_named) return plan;
  // A loop that counts tokens stands beside these only to show the fix, and is no batch-mean.
  if (arguments.settings.reduction == conformance::Reduction::kBatchMean)
    prefer(plan, [](const Declaration& declaration) { return declaration.averages_means; });
  if (!arguments.model.empty()) {
    prefer(plan, [](const Declaration& declaration) {
      return std::ranges::count(declaration.dtypes, conformance::Dtype::kFp32) > 0;
    });
  }
  return plan;
}

}  // namespace isoloss::commands
