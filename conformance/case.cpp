#include "isoloss/conformance/case.h"

#include <fmt/format.h>

#include <algorithm>

#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using reports::counted;
using reports::listed;

template <typename Predicate>
bool any_micro_batch(const Case& c, Predicate predicate) {
  return std::ranges::any_of(c.steps, [&](const Step& step) {
    return std::ranges::any_of(micro_batches(step), [&](const MicroBatch* batch) { return predicate(step, *batch); });
  });
}

std::string describe_counts(const Window& window) {
  std::vector<std::string> counts;
  for (const MicroBatch& micro_batch : window) counts.push_back(std::to_string(targets(micro_batch)));
  return listed(counts);
}

std::string describe_step(const Step& step) {
  const std::string length = counted(step.front().size(), "micro-batch", "micro-batches");
  const std::vector<const MicroBatch*> batches = micro_batches(step);
  const int first = targets(*batches.front());
  if (std::ranges::all_of(batches, [&](const MicroBatch* batch) { return targets(*batch) == first; })) {
    return fmt::format("{}{} with {}{}", length, step.size() > 1 ? " a rank" : "", counted(first, "target"),
                       batches.size() > 1 ? " each" : "");
  }
  if (step.size() == 1) return fmt::format("{} with {} targets", length, describe_counts(step.front()));
  std::vector<std::string> ranks;
  for (const Window& window : step) ranks.push_back(describe_counts(window));
  return fmt::format("{} a rank with {} targets", length, fmt::join(ranks, " | "));
}

}  // namespace

int Sample::targets() const {
  return static_cast<int>(std::count_if(labels.begin() + 1, labels.end(), [](int y) { return y != kNoTarget; }));
}

void Sample::resize(int length) {
  input_ids.resize(length, kPadToken);
  labels.resize(length, kNoTarget);
  attention_mask.resize(length, 0);
}

int targets(const MicroBatch& micro_batch) {
  int count = 0;
  for (const Sample& sample : micro_batch) count += sample.targets();
  return count;
}

int targets(const Step& step) {
  int count = 0;
  for (const MicroBatch* micro_batch : micro_batches(step)) count += targets(*micro_batch);
  return count;
}

std::vector<const MicroBatch*> micro_batches(const Step& step) {
  std::vector<const MicroBatch*> all;
  for (const Window& window : step) {
    for (const MicroBatch& micro_batch : window) all.push_back(&micro_batch);
  }
  return all;
}

bool has_uneven_counts(const Case& c) {
  return any_micro_batch(c, [](const Step& step, const MicroBatch& b) { return targets(b) != targets(step[0][0]); });
}

bool has_empty_micro_batch(const Case& c) {
  return any_micro_batch(c, [](const Step&, const MicroBatch& batch) { return targets(batch) == 0; });
}

bool has_empty_step(const Case& c) {
  return std::ranges::any_of(c.steps, [](const Step& step) { return targets(step) == 0; });
}

bool has_short_window(const Case& c) { return std::ssize(c.steps.back().front()) < c.accumulation_steps; }

bool has_uniform_rows(const Case& c) {
  return !any_micro_batch(c, [&](const Step&, const MicroBatch& b) { return b.size() != c.steps[0][0][0].size(); });
}

std::string describe(const Case& c) {
  std::vector<std::string> steps;
  for (const Step& step : c.steps) steps.push_back(describe_step(step));
  std::string text = fmt::format("{}, {}", fmt::join(steps, "; then "), counted(c.world_size(), "rank"));
  if (has_short_window(c)) text += fmt::format(", accumulation {}", c.accumulation_steps);
  if (c.model.tied) text += ", tied embeddings";
  return text;
}

const char* name_of(Reduction reduction) { return reduction == Reduction::kTokenMean ? "token-mean" : "batch-mean"; }

}  // namespace isoloss::conformance
