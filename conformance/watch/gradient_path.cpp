// What happens to the gradient between `backward` and the optimizer. Each function here looks for one fault.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "isoloss/conformance/watch/properties.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using reports::counted;
using Finding = std::optional<reports::Result>;

Finding found(const FittedStep& step, const std::string& what, const char* fault) {
  return failed("gradient",
                fmt::format("step {}: {}{}", step.step(), what, called_at(step.ranks.front()->passes.back().line)),
                {fault});
}

// Which of the first rank's passes had a gradient that did not arrive.
std::vector<bool> lost_passes(const FittedStep& step) {
  double largest = 0;
  for (const double factor : step.factors.front()) largest = std::fmax(largest, std::abs(factor));
  std::vector<bool> lost;
  for (const double factor : step.factors.front()) lost.push_back(std::abs(factor) <= step.tolerance * largest);
  return lost;
}

// As in sharpness-aware training: another line makes a trial pass, and the rest is a whole mean without it.
bool is_trial(const FittedStep& step, size_t count) {
  const std::vector<Pass>& passes = step.ranks.front()->passes;
  double mass = 0;
  for (size_t i = count; i < passes.size(); ++i) {
    if (passes[i].line == passes[count - 1].line) return false;
    for (const TokenLoss& loss : passes[i].losses) mass += loss.mass * step.factors.front()[i];
  }
  return mass == 0 || mass * static_cast<double>(step.ranks.size()) > 0.75;
}

// Scripts also clear a gradient on purpose, such as after a spike of the loss. Those passes are marked as discarded.
Finding lost_gradients(std::vector<FittedStep>& steps) {
  std::vector<FittedStep*> losing;
  std::map<size_t, int> short_rests;
  for (FittedStep& step : steps) {
    const std::vector<bool> lost = step.is_fitted() ? lost_passes(step) : std::vector<bool>();
    const size_t count = std::ranges::count(lost, true);
    if (count == 0) continue;
    if (std::ranges::is_partitioned(lost, std::identity())) step.discarded = count;
    if (step.discarded > 0 && is_trial(step, count)) continue;
    losing.push_back(&step);
    const auto is_new_epoch = [&](const Event& event) {
      return event.name == "epoch" && std::cmp_equal(event.after, count);
    };
    const bool recurs = ++short_rests[count] > 1 && losing.front()->step() > 1;
    if (step.discarded > 0 && 2 * count < lost.size() &&
        (recurs || std::ranges::any_of(step.ranks.front()->events, is_new_epoch))) {
      return found(step,
                   fmt::format("the gradient of an epoch's last {} was cleared without a step",
                               counted(count, "micro-batch", "micro-batches")),
                   "short-window-dropped");
    }
  }
  if (2 * std::ssize(losing) <= std::ranges::count_if(steps, &FittedStep::is_fitted)) return std::nullopt;
  for (FittedStep* step : losing) step->discarded = 0;
  const std::vector<bool> lost = lost_passes(*losing.front());
  return found(*losing.front(),
               fmt::format("the optimizer got nothing of {} of the window's {} micro-batches",
                           std::ranges::count(lost, true), lost.size()),
               "micro-batch-lost");
}

Finding left_over(const Evidence& evidence) {
  const std::vector<std::string>& lines = evidence.job.first().left_over;
  const std::vector<Pass>& window = evidence.steps.back().ranks.front()->passes;
  if (lines.empty() || lines.size() >= window.size() || std::ranges::count(window, lines.front(), &Pass::line) == 0)
    return std::nullopt;
  return failed("gradient",
                fmt::format("the run ended with the gradient of {} that no step applied{}",
                            counted(lines.size(), "micro-batch", "micro-batches"), called_at(lines.front())),
                {"short-window-dropped"});
}

Finding carried_over(const FittedStep& step) {
  if (!step.is_fitted()) return std::nullopt;
  // The script's own clipping shrinks the old gradient and the new ones alike.
  const double unclipped = step.may_be_clipped
                               ? step.carried / step.factors.front().back() / static_cast<double>(step.ranks.size())
                               : step.carried;
  if (!(std::abs(unclipped - 1) <= 1e-2 + step.tolerance)) return std::nullopt;
  return found(step, "the optimizer got the last step's gradient again, beside this step's", "gradient-not-cleared");
}

Finding clipped_wrongly(const FittedStep& step) {
  const Update& update = *step.ranks.front();
  const bool is_one_loop = std::ranges::count(update.passes, update.passes.front().line, &Pass::line) == update.length;
  for (const Event& clip : update.events) {
    if (clip.name != "clip" || !(clip.factor < 0.999) || std::cmp_less_equal(clip.after, step.discarded) ||
        update.is_skipped)
      continue;
    if (clip.after < update.length && (step.is_fitted() ? !step.is_even : is_one_loop)) {
      return found(step,
                   fmt::format("the gradient was clipped to {:.3g} of itself after micro-batch {} of {}", clip.factor,
                               clip.after, update.length),
                   "clip-in-window");
    }
    if (clip.missed > 0) {
      return found(step,
                   fmt::format("the gradient was clipped to {:.3g} of itself, but that of {} was left as it was",
                               clip.factor, counted(clip.missed, "parameter", "parameters")),
                   "clip-misses-partial-sums");
    }
    // A script may scale its limit instead of unscaling the gradient.
    const double scale = update.passes.back().scale;
    if (clip.is_scaled && scale > 1 && !(clip.knows_scale && clip.limit / scale >= 1e-3)) {
      return found(
          step,
          fmt::format("the gradient was clipped at {:g} while it carried the fp16 factor {:g}", clip.limit, scale),
          "clip-before-unscale");
    }
  }
  return std::nullopt;
}

Finding rounded_away(const FittedStep& step) {
  if (step.lost_to_rounding == 0) return std::nullopt;
  return found(step,
               fmt::format("summing {} gradients in 16 bits put their sum off by {}", step.ranks.front()->length,
                           reports::percent(step.lost_to_rounding)),
               "gradient-low-precision");
}

Finding not_a_number(const FittedStep& step) {
  for (const Update* rank : step.ranks) {
    for (const Pass& pass : rank->passes) {
      if (std::isfinite(rank->norm) || std::ranges::none_of(pass.losses, &TokenLoss::divides_by_zero)) continue;
      return found(step, "a micro-batch gave each of its positions the weight 0/0, so the gradient is not finite",
                   "empty-batch-nan");
    }
  }
  return std::nullopt;
}

}  // namespace

reports::Result judge_gradient_path(Evidence& evidence) {
  std::vector<Finding> findings{lost_gradients(evidence.steps), left_over(evidence)};
  for (const auto look : {carried_over, clipped_wrongly, rounded_away, not_a_number}) {
    Finding& first = findings.emplace_back();
    for (const FittedStep& step : evidence.steps) first = first ? first : look(step);
  }
  Finding all;
  for (const Finding& each : findings) {
    if (each && all && all->diagnosis->causes.front().id != each->diagnosis->causes.front().id) {
      all->message += "; " + each->message;
      all->diagnosis->causes.push_back(each->diagnosis->causes.front());
    }
    all = all ? all : each;
  }
  if (all) return *all;
  const size_t fitted = std::ranges::count_if(evidence.steps, &FittedStep::is_fitted);
  if (fitted == 0) return declined(evidence.steps.back().problem);
  return passed(fitted, "the optimizer got each micro-batch's gradient, and none of an earlier step");
}

}  // namespace isoloss::conformance
