#include "isoloss/conformance/generators.h"

#include <algorithm>

#include "isoloss/conformance/draw.h"

namespace isoloss::conformance {
namespace {

constexpr int kMostRows = 3;
constexpr int kMostTargets = 16;  // in a micro-batch

Sample draw_sample(const Model& model, int targets, bool unbroken) {
  Sample sample;
  const auto append = [&](bool labelled) {
    const int token = between(kPadToken + 1, model.vocab_size - 1);
    sample.input_ids.push_back(token);
    sample.labels.push_back(labelled ? token : kNoTarget);
    sample.attention_mask.push_back(1);
  };
  const int left_padding = !unbroken && one_in(3) ? between(1, 3) : 0;
  const int prompt = one_in(3) ? between(1, 3) : 0;
  sample.resize(left_padding);
  // Collators copy the first token into the labels, where it is no target. After padding it would be one.
  append(left_padding == 0 && prompt == 0);
  for (int i = 0; i < prompt; ++i) append(false);
  for (int i = 0; i < targets; ++i) {
    if (i > 0 && !unbroken && one_in(10)) append(false);
    append(true);
  }
  if (targets == 0) append(false);
  if (one_in(4)) sample.resize(sample.length() + between(1, 2));
  return sample;
}

MicroBatch draw_micro_batch(const Model& model, int rows, int targets, bool unbroken) {
  MicroBatch micro_batch;
  for (int row = 1; row <= rows; ++row) {
    const int share = row == rows ? targets : between(0, targets);
    micro_batch.push_back(draw_sample(model, share, unbroken));
    targets -= share;
  }
  return micro_batch;
}

// One count for each micro-batch, rank after rank.
std::vector<int> draw_counts(Counts kind, int world_size, int length) {
  const int size = world_size * length;
  std::vector<int> counts(size, between(1, kMostTargets / 2));
  if (kind == Counts::kEqual || size == 1) return counts;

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

}  // namespace

std::optional<Scaler> steady_scaler(const Declaration& declaration, double factor) {
  if (declaration.has(Feature::kStaticScale)) return Scaler{factor, 0};
  if (declaration.has(Feature::kDynamicScale)) return Scaler{factor, 2000};
  return std::nullopt;
}

Case draw_case(const Declaration& declaration, const Shape& shape) {
  Case c{.model = {.tied = one_in(3), .seed = between(0, 999'999)},
         .label_smoothing = declaration.label_smoothing,
         .reduction = declaration.reduction,
         .dtype = shape.dtype.value_or(declaration.dtypes.front()),
         .uniform_shapes = declaration.uniform_shapes,
         .accumulation_steps = shape.accumulation_steps};
  if (declaration.custom_model) c.model = {.name = *declaration.custom_model};
  if (c.dtype != Dtype::kFp32) {
    // A network's own noise in these dtypes is as large as the faults that are sought.
    c.model = {.hidden_size = c.model.vocab_size, .layers = 0, .heads = 1, .table = true, .seed = c.model.seed};
    c.master_weights = declaration.master_weights;
    if (!c.master_weights) c.lr = 64;  // Anything less would be lost in the rounding of the weights.
  }
  if (c.dtype == Dtype::kFp16) c.scaler = steady_scaler(declaration, 128);
  const int usual_rows = between(1, kMostRows);
  const bool uniform_rows = declaration.uniform_rows || c.uniform_shapes || one_in(2);
  for (int index = 0; index < shape.steps; ++index) {
    const bool is_short = shape.short_window && index == shape.steps - 1;
    const int length = is_short ? between(1, shape.accumulation_steps - 1) : shape.accumulation_steps;
    std::vector<int> counts = draw_counts(shape.counts, shape.world_size, length);
    if (declaration.empty_step && shape.counts == Counts::kSomeEmpty && one_in(6)) std::ranges::fill(counts, 0);

    Step& step = c.steps.emplace_back(shape.world_size);
    for (size_t i = 0; i < counts.size(); ++i) {
      const int rows = uniform_rows ? usual_rows : between(1, kMostRows);
      step[i / length].push_back(draw_micro_batch(c.model, shape.rows.value_or(rows), counts[i], shape.unbroken));
    }
  }
  return c;
}

}  // namespace isoloss::conformance
