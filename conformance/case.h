#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace isoloss::conformance {

inline constexpr int kNoTarget = -100;
inline constexpr int kPadToken = 0;

// One sequence. Position t predicts label t + 1, so the first label is never a target.
struct Sample {
  std::vector<int> input_ids;
  std::vector<int> labels;
  std::vector<int> attention_mask;  // 0 on padding

  int length() const { return static_cast<int>(input_ids.size()); }
  int targets() const;
  // Cuts the sample, or pads it, on the right.
  void resize(int length);
  auto operator<=>(const Sample&) const = default;
};

using MicroBatch = std::vector<Sample>;
using Window = std::vector<MicroBatch>;  // one rank's micro-batches in a step
using Step = std::vector<Window>;        // one window for each rank

enum class Reduction : uint8_t {
  kTokenMean,  // the mean over all targets of the step
  kBatchMean,  // the mean of the micro-batches' means
};

// The case model. The vocabulary is odd, so that a vector kernel has a tail to handle.
struct Model {
  int vocab_size = 37;
  int hidden_size = 16;
  int intermediate_size = 24;
  int layers = 2;
  int heads = 2;
  bool tied = false;
  int seed = 0;  // of the initial weights

  auto operator<=>(const Model&) const = default;
};

// A few steps of plain SGD, and the way in which their samples are split.
struct Case {
  Model model;
  // Large enough that the weights' rounding does not swamp an update, small enough to keep later steps well
  // conditioned.
  double lr = 1.0 / 16;
  Reduction reduction = Reduction::kTokenMean;
  int accumulation_steps = 1;
  std::vector<Step> steps;

  int world_size() const { return static_cast<int>(steps.front().size()); }
  bool operator==(const Case&) const = default;
};

int targets(const MicroBatch& micro_batch);
int targets(const Step& step);

// A step's micro-batches, rank after rank. Everything that is listed for each micro-batch has this order.
std::vector<const MicroBatch*> micro_batches(const Step& step);

// The edges that a case can have.
bool has_uneven_counts(const Case& c);
bool has_empty_micro_batch(const Case& c);
bool has_empty_step(const Case& c);
bool has_short_window(const Case& c);
bool has_uniform_rows(const Case& c);

// The case in words: "2 micro-batches with 1 and 3 targets, 1 rank".
std::string describe(const Case& c);

const char* name_of(Reduction reduction);

}  // namespace isoloss::conformance
