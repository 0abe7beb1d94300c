#include "check.h"

#include <fmt/format.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "isoloss/conformance/scratch.h"
#include "isoloss/conformance/worker/model_oracle.h"
#include "isoloss/reports/files.h"
#include "isoloss/reports/json.h"
#include "isoloss/reports/terminal.h"
#include "python.h"
#include "side_files.h"
#include "subjects.h"
#include "usage_error.h"

namespace isoloss::cli {
namespace {

using reports::Result;

constexpr const char* kEveryModel = "all";

void validate(const CheckArguments& arguments) {
  std::vector<std::string> suites;
  std::ranges::transform(conformance::all_suites(), std::back_inserter(suites), &conformance::Suite::name);
  for (const std::string& suite : arguments.settings.suites) {
    if (std::ranges::count(suites, suite) == 0) {
      throw UsageError(fmt::format("unknown suite '{}'; give one of {}", suite, fmt::join(suites, ", ")));
    }
  }
  for (const std::string& pattern : arguments.settings.properties) {
    if (conformance::selected_properties({arguments.settings.suites, {pattern}}).empty()) {
      throw UsageError(
          fmt::format("--property: nothing matches '{}'; `isoloss list --verbose` has the names", pattern));
    }
  }
  for (const std::string& option : arguments.options) {
    if (option.find('=') == std::string::npos)
      throw UsageError(fmt::format("--option: write KEY=VALUE, not '{}'", option));
  }
  if (arguments.model == kEveryModel && arguments.real_weights) {
    throw UsageError("--real-weights: give --model a hub id or a folder, not all");
  }
  if (const auto why = arguments.json.empty() ? std::nullopt : reports::why_unwritable(arguments.json)) {
    throw UsageError(fmt::format("--json: cannot write '{}': {}; give another path", arguments.json, *why));
  }
  if (const auto why = arguments.out.empty() ? std::nullopt : reports::why_unwritable_folder(arguments.out)) {
    throw UsageError(fmt::format("--out: cannot write into '{}': {}; give another folder", arguments.out, *why));
  }
}

std::map<std::string, std::string> environment() {
  utsname system{};
  ::uname(&system);
  return {{"isoloss", ISOLOSS_VERSION},
          {"system", fmt::format("{} {} {}", system.sysname, system.release, system.machine)},
          {"cores", std::to_string(std::thread::hardware_concurrency())}};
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

// One run of `isoloss check`.
class Check {
 public:
  explicit Check(const CheckArguments& arguments)
      : arguments_(arguments),
        is_sweep_(arguments.model == kEveryModel),
        settings_(is_sweep_ ? for_sweep(arguments.settings) : arguments.settings),
        style_{reports::is_interactive(STDOUT_FILENO) && std::getenv("NO_COLOR") == nullptr, arguments.verbose,
               python_command(arguments.python)},
        report_{.seed = arguments.settings.seed,
                .environment = environment(),
                .invocation = {arguments.python, arguments.device, arguments.options, arguments.real_weights,
                               arguments.settings.timeout.count()}},
        side_files_(arguments.out) {}

  reports::ExitStatus run() {
    std::optional<conformance::ModelSource> models;
    if (!arguments_.model.empty()) {
      models = {model_folder_.emplace().path(), arguments_.real_weights, arguments_.trust_remote_code};
      model_oracle_.emplace(python_worker(arguments_.python), *models, settings_.timeout);
    }
    std::vector<NamedSubject> subjects = find_subjects(arguments_, models, progress_);
    for (NamedSubject& subject : subjects) check_subject(subject);
    if (std::ranges::any_of(subjects, [](const NamedSubject& subject) { return subject.loaded.has_value(); })) {
      print(is_sweep_ ? reports::models_text(report_) : reports::closing_text(report_, style_));
    }
    if (!arguments_.json.empty()) reports::write_file(arguments_.json, reports::to_json(report_));
    return reports::exit_status(report_);
  }

 private:
  void print(const std::string& text) {
    progress_.clear();
    fmt::print("{}", text);
    std::fflush(stdout);
  }

  void check_subject(NamedSubject& subject) {
    load(subject, progress_);
    reports::SubjectInfo info{.name = subject.name};
    std::vector<Result> results;
    if (subject.loaded) {
      info.versions = subject.loaded->versions;
      info.notes = subject.loaded->notes;
      print(reports::subject_text(info, style_));
      for (const auto& variant : subject.loaded->variants) {
        for (const std::string& model : models_for(subject.name, *variant)) {
          const std::vector<Result> verdicts = model.empty() ? check_variant(subject.name, *variant, oracle_, settings_)
                                                             : check_model(info, *variant, model);
          print(is_sweep_ ? reports::model_row(verdicts, style_) : reports::verdicts_text(verdicts, style_));
          std::ranges::copy(verdicts, std::back_inserter(results));
        }
      }
    } else if (subject.error) {
      results = unjudged({.message = subject.error->what(), .details = subject.error->details});
    }
    subject.worker->stop();

    progress_.clear();
    for (Result& result : results) {
      result.subject = subject.name;
      if (reports::is_finding(result.verdict)) side_files_.save_repro(result, info, report_.invocation);
    }
    const bool went_wrong = reports::exit_status({.results = results}) != reports::kNothingUnexpected;
    if (!subject.worker->log().empty() && (went_wrong || !arguments_.out.empty())) {
      info.log = side_files_.save_log(subject.name, subject.worker->log());
    }
    report_.subjects.push_back(info);
    std::ranges::move(results, std::back_inserter(report_.results));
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
      progress_.show(fmt::format("checking {}: {}", title, suite),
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
    progress_.show_briefly("building " + model);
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
      print(reports::note_text(prepared.note));
    }
    conformance::Settings settings = settings_;
    settings.model = prepared.model;
    // A model too large to report whole takes a second or more a case.
    if (prepared.model.is_sampled) settings.cases = settings.cases.value_or(1);
    return check_variant(info.name, variant, *model_oracle_, settings);
  }

  const CheckArguments& arguments_;
  bool is_sweep_;
  conformance::Settings settings_;
  reports::TextStyle style_;
  reports::Report report_;
  SideFiles side_files_;
  reports::Progress progress_;
  conformance::ReferenceOracle oracle_;
  std::optional<conformance::Scratch> model_folder_;
  std::optional<conformance::ModelOracle> model_oracle_;
};

}  // namespace

reports::ExitStatus run_check(const CheckArguments& arguments) {
  validate(arguments);
  return Check(arguments).run();
}

}  // namespace isoloss::cli
