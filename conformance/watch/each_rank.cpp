// The properties that one rank's trace is enough for.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "isoloss/conformance/watch/properties.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using reports::Result;

constexpr const char* kUnread = "no cross-entropy could be read";

size_t count_events(const Update& update, const std::function<bool(const Event&)>& counts) {
  return std::ranges::count_if(update.events, counts);
}

bool is_advance(const Event& event) { return event.name.starts_with("schedule"); }

}  // namespace

// Masked models and classifiers have no next token to predict, and a model may have further heads that look further on.
Result judge_labels(Evidence& evidence) {
  std::set<int> aligned;
  std::set<int> misaligned;
  std::pair<const Pass*, int> example;
  for (const FittedStep& step : evidence.steps) {
    for (const Pass& pass : step.ranks.front()->passes) {
      for (const TokenLoss& loss : pass.losses) {
        if (loss.shift == 1) aligned.insert(step.step());
        if (loss.shift < 0 || loss.shift == 1 || !loss.is_shift_sure || !pass.is_causal) continue;
        misaligned.insert(step.step());
        example = {&pass, loss.shift};
      }
    }
  }
  if (!aligned.empty()) return passed(aligned.size(), "each label is the next token");
  if (misaligned.empty())
    return declined("the labels are not the model's own inputs, or the model was not seen to be causal");
  return failed(
      "labels",
      fmt::format("the model is causal, and each position's label is {}{}",
                  example.second == 0 ? "its own input" : "the input two places on", called_at(example.first->line)),
      {"labels-misaligned"});
}

Result judge_precision(Evidence& evidence) {
  std::set<int> steps;
  for (const FittedStep& step : evidence.steps) {
    for (const Pass& pass : step.ranks.front()->passes) {
      if (pass.losses.empty()) continue;
      const TokenLoss& main =
          std::ranges::max(pass.losses, {}, [](const TokenLoss& loss) { return std::abs(loss.mass); });
      if (main.is_16_bit || pass.is_total_16_bit) {
        return failed(
            "precision",
            fmt::format("the {} in 16 bits{}", main.is_16_bit ? "softmax of the loss is taken" : "loss is summed",
                        called_at(pass.line)),
            {"loss-low-precision"});
      }
      steps.insert(step.step());
    }
  }
  return steps.empty() ? declined(kUnread) : passed(steps.size(), "the loss is taken in fp32");
}

// A schedule for each epoch may advance inside a window, or after a skipped step, by chance. So a fault must be the
// rule.
Result judge_schedule(Evidence& evidence) {
  std::vector<const Update*> applied;
  std::vector<const Update*> skipped;
  for (const FittedStep& step : evidence.steps) {
    const Update& update = *step.ranks.front();
    if (update.optimizer == evidence.steps.front().ranks.front()->optimizer)
      (update.is_skipped ? skipped : applied).push_back(&update);
  }
  size_t advances = 0;
  size_t long_windows = 0;
  std::vector<std::pair<const Update*, const Event*>> inside;
  for (const Update* update : applied) {
    advances += count_events(*update, is_advance);
    long_windows += update->length > 1 ? 1 : 0;
    const auto event = std::ranges::find_if(update->events, [&](const Event& each) {
      return each.name == "schedule" && each.changes && each.after > 0 && each.after < update->length;
    });
    const auto is_new_epoch = [&](const Event& each) { return each.name == "epoch" && each.after == event->after; };
    if (event != update->events.end() && count_events(*update, is_new_epoch) == 0) inside.emplace_back(update, &*event);
  }
  if (!inside.empty() && (2 * inside.size() > long_windows ||
                          count_events(*inside.front().first, is_advance) >= inside.front().first->passes.size())) {
    const auto [update, event] = inside.front();
    return failed("schedule",
                  fmt::format("step {}: the learning rate changed after micro-batch {} of {} ({})", update->step,
                              event->after, update->length, event->line),
                  {"schedule-per-micro-batch"});
  }
  const bool is_for_each_step = applied.size() > 1 ? advances + 1 >= applied.size() : skipped.size() > 1;
  for (const Update* update : skipped) {
    const auto event =
        std::ranges::find_if(update->events, [](const Event& each) { return is_advance(each) && each.changes; });
    if (event == update->events.end() || !is_for_each_step) continue;
    return failed("schedule",
                  fmt::format("step {} was skipped for an overflow, and the learning rate changed all the same ({})",
                              update->step, event->line),
                  {"schedule-on-skip"});
  }
  if (advances == 0) return declined("no torch.optim.lr_scheduler advanced during the steps that were watched");
  if (skipped.empty() && applied.front()->passes.front().scale != 1)
    evidence.unseen.emplace_back("a schedule that advances on a skipped step, since none was skipped");
  return passed(applied.size(),
                fmt::format("the schedule advanced {} in {}, and never inside a window",
                            reports::counted(advances, "time"), reports::counted(applied.size(), "step")));
}

}  // namespace isoloss::conformance
