#include "isoloss/conformance/case/slices.h"

#include <algorithm>
#include <random>
#include <string_view>

namespace isoloss::conformance {
namespace {

template <typename Predicate>
bool any_sliced_micro_batch(const Case& c, Predicate predicate) {
  return c.context > 1 && std::ranges::any_of(c.steps, [&](const Step& step) {
           return std::ranges::any_of(micro_batches(step), [&](const MicroBatch* batch) { return predicate(*batch); });
         });
}

// A letter for each position: 't' if it predicts a target. Any tensor size of a case divides their number.
std::string_view block_of(Blocks layout, bool is_last) {
  switch (layout) {
    case Blocks::kUneven:
      return is_last ? "tttx" : "xtxx";
    case Blocks::kSomeEmpty:
      return is_last ? "xttx" : "xxxx";
    case Blocks::kEdges:
      return is_last ? "xttx" : "xtxt";
    default:
      return "xttx";
  }
}

}  // namespace

int padded_length(const Case& c, const MicroBatch& micro_batch) {
  int longest = std::ranges::max(micro_batch, {}, &Sample::length).length();
  for (const Step& step : c.steps) {
    if (c.uniform_shapes)
      longest = std::max(longest, std::ranges::max(samples_in_order(step), {}, &Sample::length).length());
  }
  const int unit = c.tensor * (c.context > 1 ? 2 * c.context : 1);
  return (longest + unit - 1) / unit * unit;
}

std::vector<int> block_targets(const Case& c, const MicroBatch& micro_batch) {
  std::vector<int> counts(2 * c.context);
  const int length = padded_length(c, micro_batch);
  for (const Sample& sample : micro_batch) {
    for (int t = 1; t < sample.length(); ++t) counts[(t - 1) * 2 * c.context / length] += sample.labels[t] != kNoTarget;
  }
  return counts;
}

bool has_uneven_blocks(const Case& c) {
  return any_sliced_micro_batch(c, [&](const MicroBatch& batch) {
    const auto [least, most] = std::ranges::minmax(block_targets(c, batch));
    return least != most;
  });
}

bool has_empty_block(const Case& c) {
  return any_sliced_micro_batch(c, [&](const MicroBatch& b) { return std::ranges::min(block_targets(c, b)) == 0; });
}

bool has_target_at_edge(const Case& c) {
  return any_sliced_micro_batch(c, [&](const MicroBatch& batch) {
    const int width = padded_length(c, batch) / (2 * c.context);
    return std::ranges::any_of(batch, [&](const Sample& sample) {
      for (int t = width; t < sample.length(); t += width) {
        if (sample.labels[t] != kNoTarget) return true;
      }
      return false;
    });
  });
}

void lay_out_blocks(Case& c, Blocks layout) {
  for_each_micro_batch(c, [&](MicroBatch& micro_batch) {
    for (Sample& sample : micro_batch) {
      std::seed_seq seeds(sample.input_ids.begin(), sample.input_ids.end());
      std::mt19937 random(seeds);
      sample = {};
      bool is_predicted = false;
      for (int block = 0; block < 2 * c.context; ++block) {
        for (const char letter : block_of(layout, block == (2 * c.context) - 1)) {
          const int token = kPadToken + 1 + static_cast<int>(random() % (Model().vocab_size - 2));
          sample.input_ids.push_back(token);
          sample.labels.push_back(is_predicted ? token : kNoTarget);
          sample.attention_mask.push_back(1);
          is_predicted = letter == 't';
        }
      }
    }
  });
}

}  // namespace isoloss::conformance
