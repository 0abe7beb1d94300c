#include "isoloss/conformance/judges.h"

#include <fmt/format.h>

#include <cmath>

#include "isoloss/conformance/weights.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using Outcome = Judgement::Outcome;

// Written so that NaN fails.
Judgement compared(Judgement judgement) {
  judgement.outcome = judgement.error <= judgement.tolerance ? Outcome::kHolds : Outcome::kFails;
  return judgement;
}

void keep_worse(Judgement& worst, Judgement next) {
  if (!worst.fails() && (next.fails() || next.share_of_tolerance() >= worst.share_of_tolerance())) {
    worst = std::move(next);
  }
}

std::string on_rank(const Trial& trial, size_t rank) {
  return trial.observed.ranks.size() > 1 ? fmt::format(" on rank {}", rank) : "";
}

using JudgeStep = std::function<Judgement(size_t step)>;

// Every rank must have reported `due` steps, of which the first `steps` are judged. A case with later ones can fail,
// but it cannot pass.
Judgement judge_steps(const Trial& trial, size_t due, size_t steps, const JudgeStep& judge_step) {
  for (size_t rank = 0; rank < trial.observed.ranks.size(); ++rank) {
    const size_t reported = trial.observed.ranks[rank].size();
    if (reported != due) {
      return {.outcome = Outcome::kFails,
              .message = fmt::format("{} reported{}, expected {}", reports::counted(reported, "step"),
                                     on_rank(trial, rank), due)};
    }
  }
  Judgement worst;
  for (size_t step = 0; step < steps; ++step) {
    Judgement judgement = judge_step(step);
    judgement.step = static_cast<int>(step);
    if (trial.c.steps.size() > 1) judgement.message = fmt::format("step {}: {}", step + 1, judgement.message);
    keep_worse(worst, std::move(judgement));
  }
  if (!worst.fails() && steps < trial.c.steps.size()) worst.outcome = Outcome::kInconclusive;
  return worst;
}

std::string describe_update(const Weights& update, const Expected& want) {
  const double size = norm(update);
  const double right_size = norm(want.update);
  if (!std::isfinite(size)) return "the weights are not finite";
  if (size == 0) return "the weights did not move";
  if (right_size == 0) return "the weights moved, where they should have stayed";
  const double factor = dot(update, want.update) / (right_size * right_size);
  if (factor > 0 && distance(scaled(update, 1 / factor), want.update) <= want.update_tolerance) {
    return fmt::format("the update is {:.4g} times the right one", factor);
  }
  return fmt::format("the update is off by {:.3g}%", 100 * distance(update, want.update) / right_size);
}

}  // namespace

Judgement judge_loss(const Trial& trial) {
  return judge_steps(trial, trial.c.steps.size(), trial.expected.size(), [&](size_t step) -> Judgement {
    const Expected& want = trial.expected[step];
    const std::optional<double> got = trial.observed.ranks.front()[step].loss;
    if (!got) return {.outcome = Outcome::kFails, .message = "no loss was reported", .expected = want.loss};
    return compared({.message = fmt::format("reported loss {:.6f}, expected {:.6f}", *got, want.loss),
                     .expected = want.loss,
                     .observed = got,
                     .error = std::abs(*got - want.loss),
                     .tolerance = want.loss_tolerance});
  });
}

Judgement judge_update(const Trial& trial) {
  return judge_steps(trial, trial.c.steps.size(), trial.expected.size(), [&](size_t step) {
    const Expected& want = trial.expected[step];
    Judgement worst;
    for (size_t rank = 0; rank < trial.observed.ranks.size(); ++rank) {
      const std::vector<StepObservation>& held = trial.observed.ranks[rank];
      const Weights update = plus(held[step].weights, step == 0 ? trial.initial : held[step - 1].weights, -1);
      Judgement judgement = compared({.expected = norm(want.update),
                                      .observed = norm(update),
                                      .error = distance(update, want.update),
                                      .tolerance = want.update_tolerance});
      if (judgement.fails()) judgement.message = describe_update(update, want) + on_rank(trial, rank);
      keep_worse(worst, std::move(judgement));
    }
    return worst;
  });
}

Judgement judge_replicas(const Trial& trial) {
  // Ranks that all miss a step still agree.
  const size_t reported = trial.observed.ranks.front().size();
  return judge_steps(trial, reported, reported, [&](size_t step) {
    const Weights& first = trial.observed.ranks.front()[step].weights;
    Judgement worst;
    for (size_t rank = 1; rank < trial.observed.ranks.size(); ++rank) {
      const double apart = distance(trial.observed.ranks[rank][step].weights, first);
      const std::string message = std::isfinite(apart)
                                      ? fmt::format("the weights of ranks 0 and {} lie {:.3g} apart", rank, apart)
                                      : "the weights are not finite";
      keep_worse(worst, compared({.message = message, .error = apart, .tolerance = rounding_of(first)}));
    }
    return worst;
  });
}

}  // namespace isoloss::conformance
