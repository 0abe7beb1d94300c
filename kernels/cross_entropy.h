#pragma once

#include <cstdint>

#include "isoloss/kernels/queue.h"
#include "isoloss/kernels/rows.h"

// The cross-entropy kernels of any back end. Pointers are to the back end's memory.
//
// A loss is `targets`, `row_stats` and `finish`. Its gradient is `gradient` later on, or `fused` in place of
// `row_stats`. Only these three touch the logits, so the chunks of a linear head and the shards of a vocabulary need no
// kernels of their own.
namespace isoloss::kernels {

inline constexpr int64_t kIgnoredRow = -1;

struct Objective {
  int64_t vocab_size = 0;         // of the whole vocabulary, not of a shard
  const float* weight = nullptr;  // one for each class, or null for 1
  float label_smoothing = 0;
  float z_loss = 0;
  float softcap = 0;  // 0 for none
};

struct Totals {
  double inverse_divisor;  // what the reduction multiplies by
  double mean_weight;      // over the classes
};

struct TargetArgs {
  Objective objective;
  const int64_t* labels = nullptr;
  int64_t rows = 0;
  int64_t shifted_length = 0;  // T if position t predicts label t + 1, or else 0
  int64_t ignore_index = -100;
  bool mean = true;
  const double* normalizer = nullptr;
  int64_t* targets = nullptr;  // for each row its class, or kIgnoredRow
  Totals* totals = nullptr;
};

// All that the loss and the gradient need to know about a row of capped logits z, or about a shard of one.
struct alignas(16) RowStats {
  // softmax(z) = exp(z - max) / sum. The two stay apart because max + log(sum) loses the sum when logits are huge.
  float max;
  float sum;
  float target;  // z[y], or 0 if y lies in another shard
  float mean;    // the sum of weight * z / vocab_size; only under label smoothing
};

struct RowArgs {
  Objective objective;
  Dtype dtype = Dtype::kFloat32;
  InputRows logits;
  int64_t rows = 0;
  int64_t first_class = 0;  // of this shard
  // An ignored row is not read. Its loss and its gradient are 0.
  const int64_t* targets = nullptr;
  const Totals* totals = nullptr;
  RowStats* stats = nullptr;

  // The gradient has the logits' dtype and shape, and is either the logits themselves or memory apart from them.
  OutputRows out;
  // A row's loss is multiplied by scale * upstream[row * upstream_stride], or by the scale alone if that is null.
  double scale = 1;
  const float* upstream = nullptr;
  int64_t upstream_stride = 0;
};

struct FinishArgs {
  Objective objective;
  int64_t rows = 0;
  int64_t shards = 1;
  const int64_t* targets = nullptr;
  const Totals* totals = nullptr;
  RowStats* stats = nullptr;  // [shards, rows]; the first shard's become those of the whole rows
  bool reduce = true;
  float* loss = nullptr;  // one number, or else one for each row
};

struct TargetKernels {
  // A bad label or normalizer throws std::invalid_argument on a CPU, and prints its value and traps on a GPU.
  void (*targets)(const TargetArgs&, const Queue&);
  void (*finish)(const FinishArgs&, const Queue&);
};

// A row's result depends on that row alone.
struct CrossEntropyKernels {
  void (*row_stats)(const RowArgs&, const Queue&);  // one read
  void (*gradient)(const RowArgs&, const Queue&);   // one read and one write, given the stats
  void (*fused)(const RowArgs&, const Queue&);      // both, in one read and one write
};

}  // namespace isoloss::kernels
