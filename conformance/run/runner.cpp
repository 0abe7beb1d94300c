// Draws the cases of each selected scenario and runs them. A case is judged by every property of its suite that covers
// it, so one run serves several properties. recorder.h takes over from there.
#include "isoloss/conformance/run/runner.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <set>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/run/checkers.h"
#include "isoloss/conformance/run/recorder.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/conformance/subject/interruption.h"

namespace isoloss::conformance {
namespace {

using reports::Verdict;

// Further cases for a property whose own were all ill-conditioned.
constexpr int kSpareCases = 4;

constexpr const char* kOutOfTime = "not run, since the subject kept running out of time";

struct PendingProperty : PendingResult {
  const Property* property;
};

PendingProperty pending_of(const Property& property, const Declaration& declaration) {
  const reports::Result result{.variant = declaration.variant,
                               .model = declaration.custom_model.value_or(""),
                               .property = property.name,
                               .reduction = name_of(declaration.reduction)};
  return {{result}, &property};
}

// Suites share nothing, so they can run in any order and give the same results.
struct SuiteRun {
  std::vector<PendingProperty> pendings;
  Explained explained;
};

void replace_losses(Declaration& declaration, const Objective& only, const std::string& reason) {
  for (const Objective& loss : declaration.losses) declaration.lacks[loss] = reason;
  declaration.losses = {only};
}

// A subject's own run does not tell the terms of a loss apart, nor what couples its samples.
Objective objective_with(const CustomModel& model, const Declaration& declaration) {
  if (declaration.has(kAnswers)) return kAnswers;
  if (!declaration.is_own_reference || !record_of(model.objective).is_coupled) return model.objective;
  return model.objective == "experts" ? kCausalLm : "per-sample";
}

Declaration with_limits(Declaration declaration, const Settings& settings) {
  declaration.max_world = std::min(declaration.max_world, settings.max_world.value_or(declaration.default_world));
  if (declaration.is_own_reference && declaration.is_adapter && record_of(declaration.losses.front()).has_answers)
    replace_losses(declaration, kAnswers, "the subject is its own reference");
  if (settings.model) {
    // Whatever needs a variant of the case model is left out.
    const std::set<Feature> general{Feature::kClipping, Feature::kMomentum,   Feature::kSchedule,
                                    Feature::kResume,   Feature::kEvaluation, Feature::kRollouts};
    const std::string reason = "this needs the case model, not --model";
    for (const Feature feature : all<Feature>()) {
      if (!general.contains(feature) && declaration.features.erase(feature) > 0)
        declaration.lacks[name_of(feature)] = reason;
    }
    declaration.lacks["pipeline"] = declaration.lacks["bf16 or fp16"] = reason;
    if (record_of(settings.model->objective).is_coupled && declaration.features.erase(Feature::kEvaluation) > 0)
      declaration.lacks[name_of(Feature::kEvaluation)] = "the model's loss is defined on a training step's samples";
    replace_losses(declaration, objective_with(*settings.model, declaration), reason);
    declaration.lacks["tensor"] = declaration.lacks["context"] = reason;
    declaration.stages = 0;
    declaration.tensor = declaration.context = 1;
    declaration.dtypes = {Dtype::kFp32};
    declaration.custom_model = settings.model->name;
    declaration.one_step = settings.model->is_sampled;
  }
  if (declaration.is_own_reference && declaration.features.erase(Feature::kScaleLoss) > 0)
    declaration.lacks[name_of(Feature::kScaleLoss)] = "a micro-batch's share of the subject's own objective is unknown";
  declaration.reduction = settings.reduction.value_or(declaration.reduction);
  if (declaration.reduction == Reduction::kBatchMean) declaration.averages_means = false;  // Then that is no fault.
  return declaration;
}

// The others arrange tokens, counts or the case model.
bool fits_any_samples(const std::string& property) {
  constexpr std::array kParts{"/any-split",     "/short-window",   "/short-batch",
                              "/several-steps", "/replicas-agree", "state/"};
  return std::ranges::any_of(kParts, [&](const char* part) { return property.find(part) != std::string::npos; });
}

// Whether the report's plot wants another case. It goes on after a wrong loss, to show how that varies with the split.
bool wants_point(const PendingProperty& pending) {
  const reports::Result& result = pending.result;
  const bool is_plotted = result.property.ends_with("-tokens-loss") && !result.property.starts_with("pipeline/");
  const bool is_wrong_value = result.verdict == Verdict::kFail && result.counterexample->observed;
  return is_plotted && std::ssize(result.losses) < kSizeCycle && (!pending.settled || is_wrong_value);
}

void add_point(PendingProperty& pending, const Trial& trial) {
  const Judgement judgement = judge(*pending.property, trial);
  if (judgement.outcome == Judgement::Outcome::kInconclusive || !judgement.expected || !judgement.observed) return;
  pending.result.losses.push_back(
      {trial.c.accumulation_steps, trial.c.world_size(), *judgement.expected, *judgement.observed, !judgement.fails()});
}

int cases_for(const Scenario& scenario, const Settings& settings, const Declaration& declaration) {
  const int usual = settings.cases.value_or(declaration.cases);
  if (scenario.effort == Effort::kSingle) return (usual + kSizeCycle - 1) / kSizeCycle;
  return scenario.effort == Effort::kHalf && !settings.cases ? (usual + 1) / 2 : usual;
}

void run_scenario(const Scenario& scenario, TrainingChecker& checker, const Settings& settings, SuiteRun& run,
                  const ShowProgress& show_progress) {
  std::vector<PendingProperty>& pendings = run.pendings;
  const std::string suite = scenario.name.substr(0, scenario.name.find('/'));
  const auto show = [&](const std::string& detail) {
    if (show_progress) show_progress(suite, fmt::format("{}: {}", scenario.name.substr(suite.size() + 1), detail));
  };
  const auto is_waiting = [&](const PendingProperty& s) {
    return !s.settled && s.property->scenario.name == scenario.name;
  };

  int cases = cases_for(scenario, settings, checker.declaration());
  const auto wants_case = [&](const PendingProperty& s, int index) {
    if (index >= cases) return is_waiting(s) && s.result.cases == 0 && s.result.discarded > 0;
    return is_waiting(s) || (s.property->scenario.name == scenario.name && index < kSizeCycle && wants_point(s));
  };
  for (int index = 0; index < cases + kSpareCases; ++index) {
    if (std::ranges::none_of(pendings, [&](const PendingProperty& s) { return wants_case(s, index); })) break;
    if (checker.limit().is_exhausted()) {
      for (PendingProperty& pending : pendings) {
        if (is_waiting(pending)) pending.settle(Verdict::kError, kOutOfTime);
      }
      return;
    }
    const auto [c, choices] = draw_from(scenario, checker.declaration(), settings.seed, index);
    // A default run tries every dtype, loss and schedule that the scenario takes in turn.
    if (!settings.cases) cases = std::max(cases, choices);
    show(fmt::format("case {} of {}", index + 1, cases));
    if (!scenario.accepts(checker.declaration(), c)) {
      for (PendingProperty& pending : pendings) {
        if (is_waiting(pending)) pending.declined = "the model is too large to be followed over several steps";
      }
      continue;
    }
    const Trial trial = checker.run(c, RunMode::kUsual);
    Recorder recorder(checker, trial, settings, show, run.explained);
    for (PendingProperty& pending : pendings) {
      const Property& property = *pending.property;
      const bool is_own = property.scenario.name == scenario.name;
      const bool is_shared = !scenario.is_apart && !property.scenario.is_apart;
      if (is_own && wants_point(pending)) add_point(pending, trial);
      if (!pending.settled && (is_own || is_shared) && property.scenario.covers(c)) recorder.record(property, pending);
      const std::vector<std::string> faults = faults_of(pending.result);
      if (!faults.empty() && pending.result.counterexample->expected)
        run.explained.emplace(faults, pending.result.script);
    }
  }
}

void run_suite(SuiteRun& run, TrainingChecker& checker, const Settings& settings, const ShowProgress& show_progress) {
  std::set<std::string> done;
  try {
    for (const PendingProperty& pending : run.pendings) {
      const Scenario& scenario = pending.property->scenario;
      if (!done.contains(scenario.name)) run_scenario(scenario, checker, settings, run, show_progress);
      done.insert(scenario.name);
    }
  } catch (const Interrupted&) {
    std::erase_if(run.pendings,
                  [&](const PendingProperty& s) { return !s.settled && !done.contains(s.property->scenario.name); });
  }
}

// A feature or a loss that the user declared is a request to check it. If no property that is there for it could, the
// run has not done what it was asked to.
void flag_unexercised(const Declaration& declaration, std::vector<PendingProperty>& pendings) {
  std::vector<std::string> declared;
  for (const Feature feature : declaration.features) declared.emplace_back(name_of(feature));
  for (const Objective& loss : declaration.losses) declared.push_back(loss);
  for (const std::string& name : declared) {
    const auto exercises = [&](const Property* p) { return std::ranges::count(p->scenario.exercises, name) > 0; };
    std::vector<PendingProperty*> tries;
    for (PendingProperty& pending : pendings) {
      if (exercises(pending.property)) tries.push_back(&pending);
    }
    const bool are_all_selected = std::ssize(tries) == std::ranges::count_if(selected_properties({}), exercises);
    const auto was_tried = [](const PendingProperty* s) { return s->result.verdict != Verdict::kUnsupported; };
    if (tries.empty() || !are_all_selected || std::ranges::any_of(tries, was_tried)) continue;
    // The subject's own reason says the most.
    PendingProperty& first =
        **std::ranges::max_element(tries, {}, [](const PendingProperty* s) { return !s->declined.empty(); });
    first.settle(Verdict::kError,
                 fmt::format("{} is declared, but could not be checked: {}", name, first.result.message));
  }
}

// Runs the cases that `case_at` gives, up to the first that settles the property.
reports::Result run_loss_cases(LossFunction& function, const LossProperty& property, const Settings& settings,
                               int cases, const std::function<LossCase(const LossChecker&, int)>& case_at) {
  PendingResult pending{{.property = property.name}};
  if (!property.keyword.empty() && !function.takes(property.keyword)) {
    pending.settle(Verdict::kUnsupported, "the function has no argument `" + property.keyword + "`");
  } else if (property.is_ours && !function.is_ours()) {
    pending.settle(Verdict::kUnsupported, "only isoloss's own ops promise this");
  } else if (function.limit().is_exhausted()) {
    pending.settle(Verdict::kError, kOutOfTime);
  }
  LossChecker checker(function);
  for (int index = 0; index < cases && !pending.settled; ++index) {
    const LossTrial trial = checker.run(case_at(checker, index), RunMode::kUsual);
    Recorder(checker, trial, settings, [](const std::string&) {}).record(property, pending);
  }
  pending.conclude();
  return pending.result;
}

}  // namespace

std::vector<reports::Result> check(Subject& subject, Oracle& oracle, const Settings& settings,
                                   const ShowProgress& show_progress, const Shared& shared) {
  const Declaration declaration = with_limits(subject.declaration(), settings);
  std::vector<SuiteRun> suites;
  std::string suite = "/";
  for (const Property* property : selected_properties(settings)) {
    if (!property->name.starts_with(suite))
      suites.push_back({.explained = shared.explained != nullptr ? *shared.explained : Explained()});
    suite = property->name.substr(0, property->name.find('/') + 1);
    PendingProperty& pending = suites.back().pendings.emplace_back(pending_of(*property, declaration));
    if (settings.model && !subject.declaration().has(Dtype::kFp32)) {
      pending.settle(Verdict::kUnsupported, "--model is judged in fp32, where a network's own noise hides no fault");
    } else if (const auto reason = property->scenario.lacks(declaration)) {
      pending.settle(Verdict::kUnsupported, *reason);
    } else if (declaration.has_own_data && !fits_any_samples(property->name)) {
      pending.settle(Verdict::kUnsupported, "the samples are those of --data");
    }
  }

  std::atomic<size_t> next = 0;
  const auto take_suites = [&](Subject* worker) {
    TrainingChecker checker(*worker, oracle, declaration, settings.timeout);
    for (size_t i = next++; i < suites.size(); i = next++) run_suite(suites[i], checker, settings, show_progress);
  };
  auto twin = shared.twin != nullptr ? std::async(std::launch::async, take_suites, shared.twin) : std::future<void>();
  take_suites(&subject);
  if (twin.valid()) twin.get();

  std::vector<PendingProperty> pendings;
  for (SuiteRun& run : suites) {
    std::ranges::move(run.pendings, std::back_inserter(pendings));
    if (shared.explained != nullptr) shared.explained->merge(run.explained);
  }
  std::ranges::for_each(pendings, &PendingResult::conclude);
  if (!subject.declaration().is_adapter) flag_unexercised(subject.declaration(), pendings);
  std::vector<reports::Result> results;
  for (PendingProperty& pending : pendings) results.push_back(std::move(pending.result));
  return results;
}

std::vector<reports::Result> replay(Subject& subject, Oracle& oracle, const Settings& settings,
                                    const std::vector<Counterexample>& counterexamples,
                                    const ShowProgress& show_progress) {
  TrainingChecker checker(subject, oracle, with_limits(subject.declaration(), settings), settings.timeout);
  std::vector<reports::Result> results;
  for (const Counterexample& each : counterexamples) {
    const auto show = [&](const std::string& detail) {
      if (show_progress) show_progress("replay", each.property->name + ": " + detail);
    };
    PendingProperty pending = pending_of(*each.property, checker.declaration());
    if (const auto reason = each.property->scenario.lacks(checker.declaration())) {
      pending.settle(Verdict::kUnsupported, *reason);
    } else if (!each.property->scenario.accepts(checker.declaration(), each.c)) {
      pending.settle(Verdict::kUnsupported, "the subject's declaration no longer admits the case");
    } else {
      show("running");
      const Trial trial = checker.run(each.c, RunMode::kUsual);
      Recorder(checker, trial, settings, show).record(*each.property, pending);
    }
    pending.conclude();
    results.push_back(std::move(pending.result));
  }
  return results;
}

reports::Result check_loss(LossFunction& function, const LossProperty& property, const Settings& settings) {
  int cases = settings.cases.value_or(kSizeCycle);
  if (property.is_large) cases = std::max(std::min(cases, 3), cases / kSizeCycle);
  return run_loss_cases(function, property, settings, cases, [&](const LossChecker& checker, int index) {
    return checker.draw(property, settings.seed, index);
  });
}

reports::Result replay_loss(LossFunction& function, const LossProperty& property, const Settings& settings,
                            const LossCase& c) {
  return run_loss_cases(function, property, settings, 1,
                        [&](const LossChecker& checker, int) { return checker.fitted(c); });
}

}  // namespace isoloss::conformance
