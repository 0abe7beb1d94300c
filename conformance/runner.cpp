#include "isoloss/conformance/runner.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "isoloss/conformance/draw.h"
#include "isoloss/conformance/interruption.h"
#include "isoloss/conformance/investigation.h"
#include "isoloss/conformance/judges.h"
#include "isoloss/conformance/lab.h"
#include "isoloss/conformance/selection.h"

namespace isoloss::conformance {
namespace {

using reports::Verdict;

// Further cases for a property whose own were all ill-conditioned.
constexpr int kSpareCases = 4;

struct Standing {
  const Property* property;
  reports::Result result;
  bool settled = false;
  std::string declined;  // the subject's reason, if it turned down a case

  void settle(Verdict verdict, const std::string& message) {
    result.verdict = verdict;
    result.message = message;
    settled = true;
  }
};

Standing standing_of(const Property& property, const Declaration& declaration) {
  return {&property,
          {.variant = declaration.variant,
           .model = declaration.custom_model.value_or(""),
           .property = property.name,
           .reduction = name_of(declaration.reduction)}};
}

Declaration with_limits(Declaration declaration, const Settings& settings) {
  declaration.max_world = std::min(declaration.max_world, settings.max_world.value_or(declaration.default_world));
  if (settings.model) {
    // Whatever needs a variant of the case model is left out.
    const std::set<Feature> general{Feature::kClipping, Feature::kMomentum, Feature::kSchedule, Feature::kResume,
                                    Feature::kEvaluation};
    const std::string reason = "this needs the case model, not --model";
    for (const Feature feature : all<Feature>()) {
      if (!general.contains(feature) && declaration.features.erase(feature) > 0)
        declaration.lacks[name_of(feature)] = reason;
    }
    declaration.lacks["pipeline"] = declaration.lacks["bf16 or fp16"] = reason;
    for (const Objective loss : declaration.losses) declaration.lacks[name_of(loss)] = reason;
    declaration.losses = {Objective::kCausalLm};
    declaration.stages = 0;
    declaration.dtypes = {Dtype::kFp32};
    declaration.custom_model = settings.model->name;
    declaration.one_step = settings.model->is_sampled;
  }
  declaration.reduction = settings.reduction.value_or(declaration.reduction);
  if (declaration.reduction == Reduction::kBatchMean) declaration.averages_means = false;  // Then that is no fault.
  return declaration;
}

void record(Standing& standing, const Trial& trial, Investigation& investigation) {
  reports::Result& result = standing.result;
  if (trial.observed.status == Observation::Status::kUnsupported) {
    standing.declined = trial.observed.message;
    return;
  }
  if (trial.observed.status == Observation::Status::kError) {
    result.details = trial.observed.details;
    standing.settle(Verdict::kError, trial.observed.message);
    return;
  }
  const Judgement judgement = judge(*standing.property, trial);
  if (judgement.outcome == Judgement::Outcome::kInconclusive) {
    ++result.discarded;
    return;
  }
  ++result.cases;
  if (judgement.fails()) {
    // This stands if the run is interrupted before the failure is confirmed.
    standing.settle(Verdict::kError, judgement.message + "; the run ended before that was confirmed");
    investigation.explain(*standing.property, result);
  } else if (judgement.share_of_tolerance() * result.tolerance >= result.error) {
    result.error = judgement.error;
    result.tolerance = judgement.tolerance;
  }
}

// Whether the report's plot wants another case. It goes on after a wrong loss, to show how that varies with the split.
bool wants_point(const Standing& standing) {
  const reports::Result& result = standing.result;
  const bool is_plotted = result.property.ends_with("-tokens-loss") && !result.property.starts_with("pipeline/");
  const bool is_wrong_value = result.verdict == Verdict::kFail && result.counterexample->observed;
  return is_plotted && std::ssize(result.losses) < kSizeCycle && (!standing.settled || is_wrong_value);
}

void add_point(Standing& standing, const Trial& trial) {
  const Judgement judgement = judge(*standing.property, trial);
  if (judgement.outcome == Judgement::Outcome::kInconclusive || !judgement.expected || !judgement.observed) return;
  standing.result.losses.push_back(
      {trial.c.accumulation_steps, trial.c.world_size(), *judgement.expected, *judgement.observed, !judgement.fails()});
}

int cases_for(const Scenario& scenario, const Settings& settings, const Declaration& declaration) {
  const int usual = settings.cases.value_or(declaration.cases);
  if (scenario.effort == Effort::kSingle) return (usual + kSizeCycle - 1) / kSizeCycle;
  return scenario.effort == Effort::kHalf && !settings.cases ? (usual + 1) / 2 : usual;
}

void run_scenario(const Scenario& scenario, Experiments& experiments, const Settings& settings,
                  std::vector<Standing>& standings, const ShowProgress& show_progress) {
  Lab& lab = experiments.lab();
  const std::string suite = scenario.name.substr(0, scenario.name.find('/'));
  const auto show = [&](const std::string& detail) {
    if (show_progress) show_progress(suite, fmt::format("{}: {}", scenario.name.substr(suite.size() + 1), detail));
  };
  const auto is_waiting = [&](const Standing& s) { return !s.settled && s.property->scenario.name == scenario.name; };

  int cases = cases_for(scenario, settings, lab.declaration());
  const auto wants_case = [&](const Standing& s, int index) {
    if (index >= cases) return is_waiting(s) && s.result.cases == 0 && s.result.discarded > 0;
    return is_waiting(s) || (s.property->scenario.name == scenario.name && index < kSizeCycle && wants_point(s));
  };
  for (int index = 0; index < cases + kSpareCases; ++index) {
    if (std::ranges::none_of(standings, [&](const Standing& s) { return wants_case(s, index); })) break;
    if (lab.timeouts() >= kMostTimeouts) {
      for (Standing& standing : standings) {
        if (is_waiting(standing))
          standing.settle(Verdict::kError, "not run, since the subject kept running out of time");
      }
      return;
    }
    const auto [c, choices] = draw_from(scenario, lab.declaration(), settings.seed, index);
    // A default run tries every dtype, loss and schedule that the scenario takes in turn.
    if (!settings.cases) cases = std::max(cases, choices);
    show(fmt::format("case {} of {}", index + 1, cases));
    if (!scenario.accepts(lab.declaration(), c)) {
      for (Standing& standing : standings) {
        if (is_waiting(standing)) standing.declined = "the model is too large to be followed over several steps";
      }
      continue;
    }
    const Trial trial = lab.run(c);
    Investigation investigation(experiments, trial, settings, show);
    for (Standing& standing : standings) {
      const Property& property = *standing.property;
      const bool is_own = property.scenario.name == scenario.name;
      const bool is_shared =
          !scenario.is_apart && !property.scenario.is_apart && property.name.starts_with(suite + "/");
      if (is_own && wants_point(standing)) add_point(standing, trial);
      if (!standing.settled && (is_own || is_shared) && property.scenario.covers(c))
        record(standing, trial, investigation);
    }
  }
}

void conclude(Standing& standing) {
  if (standing.settled) return;
  if (standing.result.cases > 0) {
    standing.settle(Verdict::kPass, "");
  } else if (!standing.declined.empty()) {
    standing.settle(Verdict::kUnsupported, standing.declined);
  } else {
    standing.settle(Verdict::kError,
                    "no case could be judged: each was ill-conditioned or went wrong at an earlier step");
  }
}

// A feature or a loss that the user declared is a request to check it. If no property that is there for it could, the
// run has not done what it was asked to.
void flag_unexercised(const Declaration& declaration, std::vector<Standing>& standings) {
  std::vector<std::string> declared;
  for (const Feature feature : declaration.features) declared.emplace_back(name_of(feature));
  for (const Objective loss : declaration.losses) declared.emplace_back(name_of(loss));
  for (const std::string& name : declared) {
    const auto exercises = [&](const Property* p) { return std::ranges::count(p->scenario.exercises, name) > 0; };
    std::vector<Standing*> tries;
    for (Standing& standing : standings) {
      if (exercises(standing.property)) tries.push_back(&standing);
    }
    const bool are_all_selected = std::ssize(tries) == std::ranges::count_if(selected_properties({}), exercises);
    const auto was_tried = [](const Standing* s) { return s->result.verdict != Verdict::kUnsupported; };
    if (tries.empty() || !are_all_selected || std::ranges::any_of(tries, was_tried)) continue;
    // The subject's own reason says the most.
    Standing& first = **std::ranges::max_element(tries, {}, [](const Standing* s) { return !s->declined.empty(); });
    first.settle(Verdict::kError,
                 fmt::format("{} is declared, but could not be checked: {}", name, first.result.message));
  }
}

}  // namespace

std::vector<reports::Result> check(Subject& subject, Oracle& oracle, const Settings& settings,
                                   const ShowProgress& show_progress) {
  Lab lab(subject, oracle, with_limits(subject.declaration(), settings), settings.timeout);
  std::vector<Standing> standings;
  for (const Property* property : selected_properties(settings)) {
    standings.push_back(standing_of(*property, lab.declaration()));
    if (settings.model && !subject.declaration().has(Dtype::kFp32)) {
      standings.back().settle(Verdict::kUnsupported,
                              "--model is judged in fp32, where a network's own noise hides no fault");
    } else if (const auto reason = property->scenario.lacks(lab.declaration())) {
      standings.back().settle(Verdict::kUnsupported, *reason);
    }
  }

  Experiments experiments(lab);
  std::set<std::string> done;
  try {
    for (const Standing& standing : standings) {
      const Scenario& scenario = standing.property->scenario;
      if (!done.contains(scenario.name)) run_scenario(scenario, experiments, settings, standings, show_progress);
      done.insert(scenario.name);
    }
  } catch (const Interrupted&) {
    std::erase_if(standings,
                  [&](const Standing& s) { return !s.settled && !done.contains(s.property->scenario.name); });
  }

  std::ranges::for_each(standings, conclude);
  if (!subject.declaration().is_adapter) flag_unexercised(subject.declaration(), standings);
  std::vector<reports::Result> results;
  for (Standing& standing : standings) results.push_back(std::move(standing.result));
  return results;
}

std::vector<reports::Result> replay(Subject& subject, Oracle& oracle, const Settings& settings,
                                    const std::vector<Counterexample>& counterexamples,
                                    const ShowProgress& show_progress) {
  Lab lab(subject, oracle, with_limits(subject.declaration(), settings), settings.timeout);
  Experiments experiments(lab);
  std::vector<reports::Result> results;
  for (const Counterexample& each : counterexamples) {
    const auto show = [&](const std::string& detail) {
      if (show_progress) show_progress("replay", each.property->name + ": " + detail);
    };
    Standing standing = standing_of(*each.property, lab.declaration());
    if (const auto reason = each.property->scenario.lacks(lab.declaration())) {
      standing.settle(Verdict::kUnsupported, *reason);
    } else if (!each.property->scenario.accepts(lab.declaration(), each.c)) {
      standing.settle(Verdict::kUnsupported, "the subject's declaration no longer admits the case");
    } else {
      show("running");
      const Trial trial = lab.run(each.c);
      Investigation investigation(experiments, trial, settings, show);
      record(standing, trial, investigation);
    }
    conclude(standing);
    results.push_back(std::move(standing.result));
  }
  return results;
}

}  // namespace isoloss::conformance
