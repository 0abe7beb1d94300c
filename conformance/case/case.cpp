#include "isoloss/conformance/case/case.h"

#include <algorithm>

namespace isoloss::conformance {
namespace {

template <typename Predicate>
bool any_micro_batch(const Case& c, Predicate predicate) {
  return std::ranges::any_of(c.steps, [&](const Step& step) {
    return std::ranges::any_of(micro_batches(step), [&](const MicroBatch* batch) { return predicate(step, *batch); });
  });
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

void for_each_micro_batch(Case& c, const std::function<void(MicroBatch&)>& edit) {
  for (Step& step : c.steps) {
    for (Window& window : step) std::ranges::for_each(window, edit);
  }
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

bool has_short_batch(const Case& c) {
  const Window& window = c.steps[0][0];
  const auto is_full = [&](const MicroBatch& batch) { return batch.size() == window.front().size(); };
  return c.steps.size() == 1 && c.replicas() == 1 && window.back().size() < window.front().size() &&
         std::all_of(window.begin(), window.end() - 1, is_full);
}

bool has_uniform_rows(const Case& c) {
  return !any_micro_batch(c, [&](const Step&, const MicroBatch& b) { return b.size() != c.steps[0][0][0].size(); });
}

bool has_left_padding(const Case& c) {
  return any_micro_batch(c, [](const Step&, const MicroBatch& batch) {
    return std::ranges::any_of(batch, [](const Sample& sample) { return sample.attention_mask.front() == 0; });
  });
}

bool overflows(const Case& c, const Step& step) {
  return c.model.overflows && std::ranges::any_of(samples_in_order(step), [&](const Sample& sample) {
           return std::ranges::count(sample.input_ids, c.model.special_token()) > 0;
         });
}

std::vector<Sample> samples_in_order(const Step& step) {
  std::vector<Sample> samples;
  for (size_t turn = 0; turn < step.front().size(); ++turn) {
    for (const Window& window : step) {
      if (turn < window.size()) samples.insert(samples.end(), window[turn].begin(), window[turn].end());
    }
  }
  return samples;
}

Case as_evaluation(Case c, const std::vector<Sample>& samples, int batch_size, int world_size) {
  Step step(world_size);
  for (int i = 0; i < std::ssize(samples); ++i) {
    Window& window = step[i / batch_size % world_size];
    if (i % batch_size == 0) window.emplace_back();
    window.back().push_back(samples[i]);
  }
  c.evaluate = true;
  c.accumulation_steps = static_cast<int>(step.front().size());
  c.steps = {step};
  return c;
}

}  // namespace isoloss::conformance
