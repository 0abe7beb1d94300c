#include "isoloss/conformance/generate/generators.h"

#include <algorithm>

#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/objectives/objectives.h"

namespace isoloss::conformance {
namespace {

constexpr int kMostRows = 3;
constexpr int kMostTargets = 16;  // in a micro-batch, or with thousands of them in a row
constexpr int kManyRows = 224;

// The edges that the subject's data and its objective allow a sample to have.
struct Allowed {
  bool left_padding;
  bool gaps;
  bool no_target;
};

struct Layout {
  int left_padding = 0;
  int prompt = 0;
  bool has_gap = false;  // after the first target, besides those that chance puts in
  int right_padding = 0;
};

// In a scenario's first case, any two samples in a row have all edges between them.
Layout draw_layout(int sample) {
  if (is_first_case()) {
    return sample % 2 == 0 ? Layout{.has_gap = true, .right_padding = between(1, 2)}
                           : Layout{.left_padding = between(1, 3), .prompt = between(1, 3)};
  }
  return {.left_padding = one_in(3) ? between(1, 3) : 0,
          .prompt = one_in(3) ? between(1, 3) : 0,
          .right_padding = one_in(4) ? between(1, 2) : 0};
}

Sample draw_sample(const Model& model, int targets, const Layout& layout, const Allowed& allowed) {
  Sample sample;
  const auto append = [&](bool labelled) {
    const int token = between(kPadToken + 1, model.vocab_size - 1);
    sample.input_ids.push_back(token);
    sample.labels.push_back(labelled ? token : kNoTarget);
    sample.attention_mask.push_back(1);
  };
  sample.resize(allowed.left_padding ? layout.left_padding : 0);
  // Collators copy the first token into the labels, where it is no target. After padding it would be one.
  append(sample.length() == 0 && layout.prompt == 0);
  for (int i = 0; i < layout.prompt; ++i) append(false);
  for (int i = 0; i < targets; ++i) {
    if (i > 0 && allowed.gaps && ((i == 1 && layout.has_gap) || one_in(10))) append(false);
    append(true);
  }
  if (targets == 0) append(false);
  sample.resize(sample.length() + layout.right_padding);
  return sample;
}

// How many of the remaining targets the first of the remaining rows gets.
int draw_share(int targets, int rows, Counts counts) {
  if (rows == 1) return targets;
  // Rows stay short, since a user's model may have few positions. They get ever fewer targets, so chunks of them
  // differ.
  if (counts == Counts::kThousands) return std::min(kMostTargets, ((3 * targets) + (2 * rows) - 1) / (2 * rows));
  if (is_first_case() && targets > rows) return between(2, targets - rows + 1);
  return between(0, targets);
}

// An answer has a token at least. Here `targets` is the length of the first, and with equal counts that of all.
int draw_answer_length(int targets, Counts counts, bool is_first) {
  return is_first || counts == Counts::kEqual ? targets : between(1, targets);
}

// `drawn` counts the case's samples.
MicroBatch draw_micro_batch(const Model& model, int rows, int targets, Counts counts, const Allowed& allowed,
                            int& drawn) {
  MicroBatch micro_batch;
  for (; rows > 0; --rows) {
    const bool is_shared_out = allowed.no_target || counts == Counts::kThousands;
    const int share =
        is_shared_out ? draw_share(targets, rows, counts) : draw_answer_length(targets, counts, micro_batch.empty());
    micro_batch.push_back(
        draw_sample(model, std::max(share, allowed.no_target ? 0 : 1), draw_layout(drawn++), allowed));
    targets -= is_shared_out ? share : 0;
  }
  return micro_batch;
}

// The same layout with other tokens. They keep their parity, on which a second term's count depends.
MicroBatch draw_alike(const Model& model, MicroBatch micro_batch) {
  for (Sample& sample : micro_batch) {
    for (int t = 0; t < sample.length(); ++t) {
      if (sample.attention_mask[t] == 0) continue;
      int& token = sample.input_ids[t];
      token = (2 * between(1, (model.vocab_size - 1) / 2)) - (token % 2);
      if (sample.labels[t] != kNoTarget) sample.labels[t] = token;
    }
  }
  return micro_batch;
}

// Ranks' totals differ too. If some micro-batches are empty, then so are a window's first, its last, and a whole rank.
std::vector<int> draw_first_counts(Counts kind, int world_size, int length) {
  std::vector<int> counts(world_size * length);
  for (int& count : counts) count = between(1, 3);
  const int rank = between(0, world_size - 1);
  const auto window = counts.begin() + (rank * length);
  const bool empties_ends = kind == Counts::kSomeEmpty && length > 2;
  window[empties_ends ? 1 : between(0, length - 1)] = between(kMostTargets - 4, kMostTargets);
  if (kind != Counts::kSomeEmpty) return counts;
  if (empties_ends) {
    window[0] = window[length - 1] = 0;
  } else if (length == 2) {
    *std::min_element(window, window + length) = 0;
  }
  if (world_size > 1) std::fill_n(counts.begin() + ((rank + 1) % world_size * length), length, 0);
  return counts;
}

// One count for each micro-batch, rank after rank.
std::vector<int> draw_counts(Counts kind, int world_size, int length, int step) {
  const int size = world_size * length;
  if (kind == Counts::kThousands) {
    // Above 2048, fp16 holds only even numbers and bf16 only multiples of 16.
    std::vector<int> counts(size);
    for (int& count : counts) count = 16 * between(8, 24);
    counts.front() = (16 * between(128, 144)) + 7;
    return counts;
  }
  std::vector<int> counts(size, is_first_case() ? 4 + (2 * (step % 3)) + between(0, 1) : between(1, kMostTargets / 2));
  if (kind == Counts::kEqual || size == 1) return counts;
  if (is_first_case()) return draw_first_counts(kind, world_size, length);

  for (int& count : counts) count = one_in(2) ? between(1, 3) : between(1, kMostTargets);
  const int small = between(0, size - 1);
  const int large = (small + between(1, size - 1)) % size;
  counts[small] = between(1, 2);
  counts[large] = between(kMostTargets / 2, kMostTargets);
  if (kind == Counts::kUneven) return counts;

  const int empty_rank = world_size > 1 && one_in(2) ? (large / length + between(1, world_size - 1)) % world_size : -1;
  for (int i = 0; i < size; ++i) {
    if (i == small || i / length == empty_rank || (i != large && one_in(5))) counts[i] = 0;
  }
  return counts;
}

Case draw_settings(const Declaration& declaration, const Shape& shape) {
  Case c{.model = {.tied = case_index() == 1 || one_in(3), .seed = between(0, 999'999)},
         .objective = shape.objective.value_or(usual_objective(declaration)),
         .label_smoothing = declaration.label_smoothing,
         .reduction = declaration.reduction,
         .dtype = shape.dtype.value_or(declaration.dtypes.front()),
         .uniform_shapes = declaration.uniform_shapes,
         .accumulation_steps = shape.accumulation_steps};
  if (declaration.custom_model) c.model = {.name = *declaration.custom_model};
  // A network's own noise in 16 bits is as large as the faults that are sought. Other objectives leave it open which
  // mask a network should be given.
  const ObjectiveRecord& record = record_of(c.objective);
  const bool suits_network =
      c.objective == kCausalLm || c.objective == kTwoHeads || record.has_answers || !record.has_reference;
  if (c.dtype != Dtype::kFp32 || !suits_network)
    c.model = {.hidden_size = c.model.vocab_size, .layers = 0, .heads = 1, .table = true, .seed = c.model.seed};
  c.model.value_head = record.reads_values;
  if (record.has_answers && declaration.on_policy) c.updates_per_rollout = 1;
  if (record.has_answers && !c.model.table) c.lr /= 8;  // These losses add up an answer's tokens, and some square that.
  if (c.dtype != Dtype::kFp32) {
    c.master_weights = declaration.master_weights;
    if (!c.master_weights) c.lr = 64;  // Anything less would be lost in the rounding of the weights.
  }
  if (c.dtype == Dtype::kFp16) c.scaler = steady_scaler(declaration, 128);
  return c;
}

}  // namespace

Objective usual_objective(const Declaration& declaration) {
  return declaration.has(kCausalLm) ? kCausalLm : declaration.losses.front();
}

std::optional<Scaler> steady_scaler(const Declaration& declaration, double factor) {
  if (declaration.has(Feature::kStaticScale)) return Scaler{factor, 0};
  if (declaration.has(Feature::kDynamicScale)) return Scaler{factor, 2000};
  return std::nullopt;
}

Case draw_case(const Declaration& declaration, const Shape& shape) {
  Case c = draw_settings(declaration, shape);
  const bool is_unbroken = record_of(c.objective).needs_unbroken_samples;
  const bool has_answers = record_of(c.objective).has_answers;
  const Allowed allowed{.left_padding = !is_unbroken && declaration.padding == Padding::kAny,
                        .gaps = !is_unbroken,
                        .no_target = !has_answers};
  const bool uniform_rows = declaration.uniform_rows || c.uniform_shapes ||
                            (has_answers && shape.counts == Counts::kEqual) || (!is_first_case() && one_in(2));
  const int usual_rows = between(is_first_case() ? 2 : 1, kMostRows);
  const auto draw_rows = [&](size_t place) {
    if (shape.counts == Counts::kThousands) return uniform_rows || place == 0 ? kManyRows : kManyRows / 4;
    if (uniform_rows) return usual_rows;
    return is_first_case() ? kMostRows - static_cast<int>(place % 2) : between(1, kMostRows);
  };
  // A second term has as many targets in each micro-batch only if they are all alike.
  const bool are_alike = declaration.equal_counts ||
                         (declaration.averages_means && shape.counts == Counts::kEqual && c.objective == kTwoHeads);
  int drawn = 0;
  for (int index = 0; index < shape.steps; ++index) {
    int length = shape.accumulation_steps;
    if (shape.short_window && index == shape.steps - 1) length = is_first_case() ? length - 1 : between(1, length - 1);
    const std::vector<int> counts =
        draw_counts(declaration.equal_counts && shape.counts != Counts::kThousands ? Counts::kEqual : shape.counts,
                    shape.world_size, length, index);
    Step& step = c.steps.emplace_back(shape.world_size);
    for (size_t i = 0; i < counts.size(); ++i) {
      step[i / length].push_back(are_alike && drawn > 0 ? draw_alike(c.model, c.steps[0][0][0])
                                                        : draw_micro_batch(c.model, shape.rows.value_or(draw_rows(i)),
                                                                           shape.targets.value_or(counts[i]),
                                                                           shape.counts, allowed, drawn));
    }
  }
  return c;
}

}  // namespace isoloss::conformance
