#include "isoloss/conformance/generate/generators.h"

#include <rapidcheck.h>

#include <algorithm>

namespace isoloss::conformance {
namespace {

// Up to these sizes, items are also tried one by one.
constexpr int kFewMicroBatches = 64;
constexpr int kFewTargets = 64;

// Collects edited copies of a case, leaving out those that an edit did not change and those that it has already.
class Candidates {
 public:
  explicit Candidates(const Case& original) : original_(original) {}

  void add(const std::function<void(Case&)>& edit) {
    Case c = original_;
    edit(c);
    if (c != original_ && std::ranges::find(cases_, c) == cases_.end()) cases_.push_back(std::move(c));
  }

  // Editing all micro-batches alike is what keeps equal counts equal.
  void add_to_all(const std::function<void(MicroBatch&)>& edit) {
    add([&](Case& c) { for_each_micro_batch(c, edit); });
  }

  void add_to_each(const std::function<void(MicroBatch&)>& edit) {
    if (original_.accumulation_steps > kFewMicroBatches) return;
    for (size_t s = 0; s < original_.steps.size(); ++s) {
      for (size_t rank = 0; rank < original_.steps[s].size(); ++rank) {
        for (size_t i = 0; i < original_.steps[s][rank].size(); ++i) add([&](Case& c) { edit(c.steps[s][rank][i]); });
      }
    }
  }

  std::vector<Case> take() { return std::move(cases_); }

 private:
  const Case& original_;
  std::vector<Case> cases_;
};

struct Cut {
  int begin;
  int end;
};

// Ranges to remove from `size` items, none of them all: all but one or two at an end, halves, quarters, single items.
std::vector<Cut> cuts(int size) {
  std::vector<Cut> all;
  for (const int kept : {1, 2}) {
    if (kept < size) all.insert(all.end(), {{kept, size}, {0, size - kept}});
  }
  for (int length = size / 2; length > (size > kFewMicroBatches ? size / 8 : 0); length /= 2) {
    for (int begin = 0; begin < size; begin += length) all.push_back({begin, std::min(size, begin + length)});
  }
  return all;
}

template <typename T>
void remove(std::vector<T>& items, const Cut& cut) {
  const int size = static_cast<int>(items.size());
  items.erase(items.begin() + std::min(cut.begin, size), items.begin() + std::min(cut.end, size));
}

void remove_micro_batches(Case& c, const Cut& cut) {
  c.accumulation_steps -= cut.end - cut.begin;
  for (Step& step : c.steps) {
    for (Window& window : step) {
      const MicroBatch first = window.front();
      remove(window, cut);
      if (window.empty()) window.push_back(first);
    }
  }
}

void shrink_split(const Case& c, Candidates& candidates) {
  for (const Cut& cut : cuts(static_cast<int>(c.steps.size()))) {
    candidates.add([&](Case& next) {
      remove(next.steps, cut);
      if (next.resume_after > 0)
        next.resume_after = std::max(1, next.resume_after - (cut.begin < next.resume_after ? 1 : 0));
    });
  }
  for (const Cut& cut : cuts(c.replicas())) {
    candidates.add([&](Case& next) {
      for (Step& step : next.steps) remove(step, cut);
    });
  }
  for (const int size : {1, 2}) {
    candidates.add([&](Case& next) { next.tensor = std::min(next.tensor, size); });
    candidates.add([&](Case& next) { next.context = std::min(next.context, size); });
  }
  for (const Cut& cut : cuts(c.accumulation_steps))
    candidates.add([&](Case& next) { remove_micro_batches(next, cut); });
  if (has_short_window(c)) {
    candidates.add([](Case& next) {
      for (Window& window : next.steps.back()) window.resize(1);
    });
  }
}

// The micro-batch's first `count` targets as one sample without padding or prompt.
MicroBatch plain_micro_batch(const MicroBatch& micro_batch, int count) {
  const Sample& first = micro_batch.front();
  const auto start = std::ranges::find(first.attention_mask, 1) - first.attention_mask.begin();
  Sample plain{{first.input_ids[start]}, {start == 0 ? first.labels[0] : kNoTarget}, {1}};
  const auto append = [&](int token, int label) {
    plain.input_ids.push_back(token);
    plain.labels.push_back(label);
    plain.attention_mask.push_back(1);
  };
  for (const Sample& sample : micro_batch) {
    for (int t = 1; t < sample.length() && plain.length() <= count; ++t) {
      if (sample.labels[t] != kNoTarget) append(sample.input_ids[t], sample.labels[t]);
    }
  }
  if (plain.length() == 1) append(plain.input_ids[0], kNoTarget);
  return {plain};
}

// Keeps the rows, their left padding and their prompts, for a fault that needs them.
void keep_targets(MicroBatch& micro_batch, int count) {
  for (Sample& sample : micro_batch) {
    int end = static_cast<int>(std::ranges::find(sample.attention_mask, 1) - sample.attention_mask.begin()) + 2;
    for (int t = 1; t < sample.length(); ++t) {
      if (sample.labels[t] == kNoTarget) continue;
      if (count-- > 0) {
        end = t + 1;
      } else {
        sample.labels[t] = kNoTarget;
      }
    }
    sample.resize(std::min(end, sample.length()));
  }
}

void keep_fullest_row(MicroBatch& micro_batch) { micro_batch = {std::ranges::max(micro_batch, {}, &Sample::targets)}; }

// Only a few targets go into one row, since attention's cost grows with the square of its length.
void join_rows(MicroBatch& micro_batch) {
  if (targets(micro_batch) <= kFewTargets) micro_batch = plain_micro_batch(micro_batch, targets(micro_batch));
}

void halve_many_rows(MicroBatch& micro_batch) {
  if (micro_batch.size() > 8) micro_batch.resize(micro_batch.size() / 2);
}

void drop_a_target(MicroBatch& micro_batch) {
  if (targets(micro_batch) <= kFewTargets) keep_targets(micro_batch, std::max(1, targets(micro_batch) - 1));
}

void shrink_data(Candidates& candidates) {
  candidates.add_to_all([](MicroBatch& batch) { batch = plain_micro_batch(batch, 1); });
  candidates.add_to_all(join_rows);
  candidates.add_to_all(keep_fullest_row);
  candidates.add_to_all(halve_many_rows);
  for (const int count : {1, 2, 4}) candidates.add_to_all([&](MicroBatch& batch) { keep_targets(batch, count); });
  for (const int count : {1, 2}) candidates.add_to_each([&](MicroBatch& batch) { keep_targets(batch, count); });
  candidates.add_to_each(join_rows);
  candidates.add_to_each(keep_fullest_row);
  candidates.add_to_all(drop_a_target);
  candidates.add_to_each(drop_a_target);
}

void shrink_settings(Candidates& candidates) {
  candidates.add([](Case& c) { c.model.tied = false; });
  candidates.add([](Case& c) { c.momentum = 0; });
  candidates.add([](Case& c) { c.lr_decay = 1; });
  candidates.add([](Case& c) { c.max_grad_norm.reset(); });
  candidates.add([](Case& c) { c.resume_after = 0; });
  candidates.add([](Case& c) { c.model.overflows = false; });
  candidates.add([](Case& c) { c.model.returns = Returns::kLogits; });
}

void shrink_pipeline(const Pipeline& pipeline, Candidates& candidates) {
  for (int cut = 0; cut < std::ssize(pipeline.cuts); ++cut) {
    candidates.add([&](Case& c) { remove(c.pipeline->cuts, {cut, cut + 1}); });
  }
  candidates.add([](Case& c) { c.pipeline->cargo.reset(); });
  candidates.add([](Case& c) { c.pipeline->checkpoint = false; });
  candidates.add([](Case& c) { c.pipeline->class_name.reset(); });
  candidates.add([](Case& c) { c.model.skip = false; });
}

// The samples are dealt out anew each time, as a loader would.
void shrink_evaluation(const Case& c, Candidates& candidates) {
  const std::vector<Sample> samples = samples_in_order(c.steps.front());
  const int rows = static_cast<int>(c.steps[0][0][0].size());
  const auto add = [&](const std::vector<Sample>& kept, int batch_size, int world_size) {
    candidates.add([&](Case& next) { next = as_evaluation(c, kept, batch_size, world_size); });
  };
  for (int world_size = 1; world_size < c.world_size(); ++world_size) add(samples, rows, world_size);
  for (const Cut& cut : cuts(static_cast<int>(samples.size()))) {
    std::vector<Sample> kept = samples;
    remove(kept, cut);
    add(kept, rows, c.world_size());
  }
  for (int batch_size = 1; batch_size < rows; ++batch_size) add(samples, batch_size, c.world_size());
  for (const int most : {1, 2}) {
    std::vector<Sample> plain;
    for (const Sample& sample : samples) plain.push_back(plain_micro_batch({sample}, most).front());
    add(plain, rows, c.world_size());
  }
}

}  // namespace

std::vector<Case> smaller_cases(const Case& c) {
  Candidates candidates(c);
  if (c.evaluate) {
    shrink_evaluation(c, candidates);
    shrink_settings(candidates);
  } else {
    // The smallest case comes first: it usually still hangs, and each try that hangs costs a second or more.
    if (c.pipeline) {
      candidates.add([](Case& next) {
        next.steps.assign(1, Step(1, Window(1, plain_micro_batch(next.steps[0][0][0], 1))));
        next.accumulation_steps = 1;
        next.pipeline->cuts.resize(std::min(1, next.stages() - 1));
      });
      shrink_pipeline(*c.pipeline, candidates);
    }
    // A large case takes long to run, and most faults do not need its size.
    if (targets(c.steps.front()) > 4 * kFewTargets) {
      candidates.add_to_all(
          [](MicroBatch& batch) { batch = plain_micro_batch(batch, std::min(2, 1 + (targets(batch) / 1024))); });
    }
    shrink_split(c, candidates);
    shrink_settings(candidates);
    shrink_data(candidates);
  }
  return candidates.take();
}

std::vector<LossCase> smaller_cases(const LossCase& c) {
  std::vector<LossCase> cases;
  const auto add = [&](int rows, int ignored, int vocab) {
    LossCase next = c;
    next.rows = rows, next.ignored = ignored, next.vocab = vocab;
    // Under an fp16 scale of 65536, one target's gradient alone may overflow.
    const int least_targets = std::min(c.targets(), c.upstream > 32768 ? 2 : 1);
    if (next != c && next.is_valid() && next.targets() >= least_targets) cases.push_back(next);
  };
  const int one_ignored = std::min(c.ignored, 1);
  for (const int rows : {1, 2, 3, c.rows / 2}) {
    if (rows <= c.rows) add(rows, one_ignored, c.vocab);
  }
  // A vocabulary keeps its remainder by 64, since another remainder could bring in another fault.
  for (const int vocab : {64 * c.shards + c.vocab % 64, c.vocab / 128 * 64 + c.vocab % 64}) {
    if (vocab < c.vocab) add(c.rows, c.ignored, vocab);
  }
  return cases;
}

template <typename AnyCase>
AnyCase shrink(const AnyCase& c, const std::function<bool(const std::type_identity_t<AnyCase>&)>& still_fails) {
  const auto tree = rc::shrinkable::shrinkRecur(
      c, [](const AnyCase& parent) { return rc::seq::fromContainer(smaller_cases(parent)); });
  return rc::shrinkable::findLocalMin(tree, still_fails).first;
}

template Case shrink(const Case&, const std::function<bool(const Case&)>&);
template LossCase shrink(const LossCase&, const std::function<bool(const LossCase&)>&);

}  // namespace isoloss::conformance
