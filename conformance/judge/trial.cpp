#include "isoloss/conformance/judge/trial.h"

#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <future>
#include <optional>

#include "isoloss/conformance/judge/own_reference.h"
#include "isoloss/conformance/subject/interruption.h"
#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

// A stage reports only its own parameters, and perhaps no loss. Each rank is given the rest by the other stages of its
// replica, so that judges need not know about stages.
void join_stages(const Case& c, Trace& observed) {
  for (int rank = 0; rank < c.world_size(); ++rank) {
    for (const int other : c.mesh().along(MeshAxis::kStage, rank)) {
      const size_t steps = other == rank ? 0 : std::min(observed.ranks[rank].size(), observed.ranks[other].size());
      for (size_t step = 0; step < steps; ++step) {
        StepTrace& own = observed.ranks[rank][step];
        const StepTrace& theirs = observed.ranks[other][step];
        own.weights.insert(theirs.weights.begin(), theirs.weights.end());
        if (!own.loss) own.loss = theirs.loss;
      }
    }
  }
}

// Why the reported weights cannot be those of the case model, if so.
std::optional<std::string> misfit(const Trace& observed, const Weights& initial) {
  for (size_t rank = 0; rank < observed.ranks.size(); ++rank) {
    for (const StepTrace& step : observed.ranks[rank]) {
      for (const auto& [name, values] : step.weights) {
        if (!initial.contains(name) || initial.at(name).size() != values.size()) {
          return fmt::format("rank {} reported {} values for '{}', which is no parameter of that size", rank,
                             values.size(), name);
        }
      }
      for (const auto& [name, values] : initial) {
        if (!step.weights.contains(name)) return fmt::format("rank {} reported a model without '{}'", rank, name);
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Weights> weights_after(const Case& c, const Trace& observed, size_t step) {
  Weights merged;
  for (const std::vector<StepTrace>& rank : observed.ranks) {
    if (step >= rank.size()) return std::nullopt;
    const Weights& held = rank[step].weights;
    merged.insert(held.begin(), held.end());
    if (!(distance(held, merged) <= rounding_of(c, held))) return std::nullopt;
  }
  return merged;
}

void settle_trace(Trial& trial, const Declaration& declaration) {
  const Case& c = trial.c;
  Trace& observed = trial.observed;
  const bool may_refuse = (c.pipeline && c.pipeline->is_probe()) || (has_empty_step(c) && !declaration.empty_step);
  if (observed.status == Trace::Status::kFailed && observed.refused && may_refuse)
    observed = {.status = Trace::Status::kUnsupported, .message = "every rank refused: " + observed.message};
  if (observed.status != Trace::Status::kCompleted) return;
  join_stages(c, observed);
  if (const auto reason = trial.initial.empty() ? std::nullopt : misfit(observed, trial.initial))
    observed = {.status = Trace::Status::kError, .message = *reason};
}

Trial run_trial(Subject& subject, Oracle& oracle, const Case& c, const RunOptions& options) try {
  throw_if_interrupted();
  Trial trial{.c = c, .initial = oracle.initial_weights(c)};
  Expectation expectation(c, subject.declaration(), oracle);
  // The first step's answer does not depend on the subject, so it is worked out meanwhile.
  auto first = std::async(std::launch::async,
                          [&, initial = trial.initial] { return expectation.next(c.steps.front(), initial); });
  trial.observed = subject.run(c, trial.initial, options);
  settle_trace(trial, subject.declaration());
  if (trial.observed.status != Trace::Status::kCompleted) return trial;

  std::optional<Weights> before = trial.initial;
  for (size_t step = 0; step < c.steps.size() && before; ++step) {
    std::optional<Expected> expected = step == 0 ? first.get() : expectation.next(c.steps[step], *before);
    if (!expected) break;
    trial.expected.push_back(std::move(*expected));
    before = weights_after(c, trial.observed, step);
  }
  return trial;
} catch (const OracleError& error) {
  return {.c = c, .observed = {.status = Trace::Status::kError, .message = error.what()}};
}

TrialRunner::TrialRunner(Subject& subject, Oracle& oracle, Declaration declaration, Seconds timeout)
    : subject_(subject),
      own_(declaration.is_own_reference ? std::make_shared<OwnReference>(subject, oracle, timeout) : nullptr),
      oracle_(own_ ? *own_ : oracle),
      declaration_(std::move(declaration)),
      limit_(timeout) {}

Trial TrialRunner::run(const Case& c, RunMode mode) {
  Trial trial = limit_.apply(mode, [&](const RunOptions& options) {
    return own_ ? own_->run_trial(c, options) : run_trial(subject_, oracle_, c, options);
  });
  // Tensors of ever new shapes leave holes in glibc's heap that it does not reuse, so a long run would keep growing.
  if (mode != RunMode::kHurried) ::malloc_trim(0);
  return trial;
}

}  // namespace isoloss::conformance
