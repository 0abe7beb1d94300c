#include "isoloss/conformance/judge/judges.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/trace/weights.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using Outcome = Judgement::Outcome;

// Written so that NaN fails.
Judgement compared(Judgement judgement) {
  judgement.outcome = judgement.error <= judgement.tolerance ? Outcome::kHolds : Outcome::kFails;
  return judgement;
}

std::string on_rank(const Trial& trial, size_t rank) {
  return trial.c.world_size() > 1 && !trial.c.pipeline ? fmt::format(" on rank {}", rank) : "";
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
  return "the update is off by " + reports::percent(distance(update, want.update) / right_size);
}

// If so, a wrong update is the doing of the optimizer or of its schedule.
bool has_right_gradient(const StepTrace& got, const Expected& want) {
  const Weights right = scaled(want.exact.gradient, want.clip);
  const auto fits = [&](const auto& given) {
    return right.contains(given.first) && right.at(given.first).size() == given.second.size();
  };
  return got.gradient.size() == right.size() && std::ranges::all_of(got.gradient, fits) &&
         distance(got.gradient, right) <= want.gradient_tolerance * norm(right);
}

}  // namespace

Judgement judge(const Property& property, const Trial& trial) {
  switch (trial.observed.status) {
    case Trace::Status::kCompleted:
      return property.judge(trial);
    case Trace::Status::kFailed:
    case Trace::Status::kHung:
      if (property.judges_failures) return property.judge(trial);
      return {.outcome = Judgement::Outcome::kFails, .message = trial.observed.message};
    default:
      return {.outcome = Judgement::Outcome::kInconclusive};
  }
}

void keep_worse(Judgement& worst, Judgement next) {
  if (worst.fails() || (worst.outcome == Outcome::kInconclusive && !next.fails())) return;
  if (next.outcome != Outcome::kHolds || next.share_of_tolerance() >= worst.share_of_tolerance())
    worst = std::move(next);
}

Judgement failure(std::string message, Aspect aspect) {
  return {.outcome = Outcome::kFails, .message = std::move(message), .aspect = aspect};
}

Judgement each_close(const std::string& what, const StepTrace& observed, const std::string& value,
                     const std::vector<double>& want, double tolerance) {
  const std::vector<double> got = observed.numbers(value);
  Judgement worst;
  if (got.empty()) {
    worst = failure(what + " was not reported");
  } else if (got.size() != want.size()) {
    worst = failure(fmt::format("{} was reported {} times, not {}", what, got.size(), want.size()));
  }
  for (size_t i = 0; i < got.size() && !worst.fails(); ++i) {
    keep_worse(worst, compared({.message = fmt::format("{} is {:.7g}, expected {:.7g}", what, got[i], want[i]),
                                .expected = want[i],
                                .observed = got[i],
                                .error = std::abs(got[i] - want[i]),
                                .tolerance = tolerance}));
  }
  worst.tolerance = tolerance;
  worst.aspect = Aspect::kValue;
  worst.value = value;
  worst.values = want;
  return worst;
}

Judgement judge_each_step(const Trial& trial, const std::function<Judgement(const Expected&, size_t step)>& judge) {
  return judge_steps(trial, trial.c.steps.size(), trial.expected.size(),
                     [&](size_t step) { return judge(trial.expected[step], step); });
}

Judgement judge_each_rank(const Trial& trial,
                          const std::function<Judgement(const Expected&, size_t rank, const StepTrace&)>& judge) {
  return judge_each_step(trial, [&](const Expected& want, size_t step) {
    Judgement worst;
    for (size_t rank = 0; rank < trial.observed.ranks.size(); ++rank) {
      Judgement judgement = judge(want, rank, trial.observed.ranks[rank][step]);
      judgement.message += on_rank(trial, rank);
      keep_worse(worst, std::move(judgement));
    }
    return worst;
  });
}

Judgement judge_loss(const Trial& trial) {
  return judge_each_step(trial, [&](const Expected& want, size_t step) {
    const std::optional<double> got = trial.observed.ranks.front()[step].loss;
    return compared({.message = got ? fmt::format("reported loss {:.6f}, expected {:.6f}", *got, want.exact.loss)
                                    : "the loss was not reported",
                     .expected = want.exact.loss,
                     .observed = got,
                     .error = std::abs(got.value_or(NAN) - want.exact.loss),
                     .tolerance = want.loss_tolerance,
                     .aspect = Aspect::kLoss});
  });
}

Judgement judge_update(const Trial& trial) {
  return judge_each_rank(trial, [&](const Expected& want, size_t, const StepTrace& got) {
    const Weights update = plus(got.weights, want.before, -1);
    Judgement judgement = compared({.expected = norm(want.update),
                                    .observed = norm(update),
                                    .error = distance(update, want.update),
                                    .tolerance = want.update_tolerance,
                                    .aspect = Aspect::kUpdate});
    if (!judgement.fails() && !want.own_rates.empty() && !got.numbers("lr").empty()) {
      const Judgement rate =
          each_close("the learning rate", got, "lr", want.own_rates, 1e-6 * std::ranges::max(want.own_rates));
      if (rate.fails()) return rate;
    }
    if (!judgement.fails()) return judgement;
    judgement.message = describe_update(update, want);
    if (has_right_gradient(got, want)) judgement.message += ", though the optimizer was given the right gradient";
    return judgement;
  });
}

Judgement judge_finite(const Trial& trial) {
  for (size_t rank = 0; rank < trial.observed.ranks.size(); ++rank) {
    for (size_t step = 0; step < trial.observed.ranks[rank].size(); ++step) {
      if (std::isfinite(norm(trial.observed.ranks[rank][step].weights))) continue;
      return {.outcome = Outcome::kFails,
              .message = fmt::format("after step {}, the weights are not finite{}", step + 1, on_rank(trial, rank)),
              .step = static_cast<int>(step),
              .error = NAN,
              .aspect = Aspect::kFinite};
    }
  }
  return {};
}

Judgement judge_update_and_loss(const Trial& trial) {
  Judgement worst = judge_update(trial);
  keep_worse(worst, judge_loss(trial));
  return worst;
}

Judgement judge_scale(const Trial& trial) {
  return judge_each_rank(trial, [](const Expected& want, size_t, const StepTrace& got) {
    return each_close("the fp16 factor", got, "scale", {want.scale}, 0);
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
      keep_worse(worst, compared({.message = message,
                                  .error = apart,
                                  .tolerance = rounding_of(trial.c, first),
                                  .aspect = Aspect::kReplicas}));
    }
    return worst;
  });
}

bool Scenario::accepts(const Declaration& declaration, const Case& c) const {
  if (!covers(c)) return false;
  if (!has_empty_steps && !has_short_batches) return admits(declaration, c);
  Declaration widened = declaration;
  widened.empty_step = declaration.empty_step || has_empty_steps;
  widened.uniform_rows = declaration.uniform_rows && !has_short_batches;
  return admits(widened, c);
}

Drawn draw_from(const Scenario& scenario, const Declaration& declaration, uint64_t seed, int index) {
  Case c;
  const int choices = draw_with([&] { c = scenario.draw(declaration); }, seed, scenario.name, index);
  if (declaration.one_step) c.steps.erase(c.steps.begin(), c.steps.end() - 1);
  return {c, choices};
}

}  // namespace isoloss::conformance
