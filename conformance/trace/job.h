// What the probe saw of a training job. Each field has the name that it has in a trace file.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace isoloss::conformance {

// A few entries of each parameter's gradient, one parameter after the other.
struct Sketch {
  std::vector<float> entries;
};

// One cross-entropy of a backward pass.
struct TokenLoss {
  int classes = 0;
  bool is_16_bit = false;
  bool divides_by_zero = false;
  double positions = 0;
  double targets = 0;
  double rows = 0;             // 0 if unknown
  double sequences = 0;        // the rows that have a target
  double mass = 0;             // the sum of the targets' weights
  double spread = 0;           // how far those weights differ, relative to the largest
  double sequence_spread = 0;  // how far they are from giving each sequence's mean one weight
  double loss_sum = 0;
  double own_sum = 0;       // with the script's label smoothing or soft targets
  double sequence_sum = 0;  // of the sequences' means
  double loss_error = 0;    // how far those sums may be off
  std::vector<uint32_t> samples;
  uint32_t label_digest = 0;  // of all its targets
  int shift = -1;             // how many places on each label stands in the inputs; -1 if nowhere
  bool is_shift_sure = false;
  bool is_vocabulary_split = false;  // over tensor ranks
  bool has_own_labels_only = false;  // in the sums of losses, so those of the tensor ranks add up
};

// One call of `backward`, which is usually one micro-batch.
struct Pass {
  std::string line;
  std::vector<TokenLoss> losses;
  double total = 0;  // the value that it was called on
  bool is_total_16_bit = false;
  bool is_gradient_16_bit = false;
  double scale = 1;  // the fp16 factor
  bool by_sequence = false;
  bool is_causal = false;
  Sketch gradient;  // its own; empty if it reaches none of the optimizer's parameters
};

struct Event {
  std::string name;  // "clip", "schedule", "schedule-after-step" or "epoch"
  int after = 0;     // so many of the window's passes
  double factor = 1;
  double limit = 0;
  bool is_scaled = false;
  bool knows_scale = false;
  bool changes = false;
  std::string line;
  int missed = 0;  // the parameters that clipping was given, and whose gradient it left as it was
};

// One step of one optimizer on one rank.
struct Update {
  int step = 0;  // from 1
  int optimizer = 0;
  int length = 0;
  bool is_skipped = false;
  double lr = 0;
  std::vector<Pass> passes;
  std::vector<Event> events;
  std::vector<size_t> sizes;       // of each parameter's part of a sketch
  std::vector<std::string> names;  // of the parameters, under `vary`
  Sketch gradient;  // that the optimizer was given, with its last clipping undone; NaN where it is unknown
  double norm = 0;  // of all that it was given here
  bool is_sharded = false;
  std::vector<uint32_t> weights_before;  // a digest of each parameter; 0 for a shard, and 1 if it is all zeros
  std::vector<uint32_t> weights_after;
};

// The first few values of a module's output, for each row.
struct Layer {
  std::string name;
  std::vector<std::vector<double>> rows;
};

// Under `vary`: one call of the model, which a backward pass has reached.
struct Forward {
  int step = 0;
  std::vector<std::vector<double>> rows;  // for each, the marks by which it is known
  double error = 0;                       // of those, relative
  std::vector<Layer> layers;              // in the order in which they ended
  bool is_16_bit = false;
  bool draws = false;  // random numbers, before `backward`
};

struct Logged {
  int step = 0;  // how many had ended
  std::string source;
  std::string name;
  std::string line;
  double value = 0;
  double resolution = 0;
};

struct RankTrace {
  std::string script;
  int rank = 0;
  int world_size = 1;
  std::string meeting;  // what the ranks of one job have in common
  double started = 0;   // seconds since 1970
  std::map<std::string, std::string> versions;

  double last_time = 0;
  std::map<std::pair<int, int>, Update> updates;  // by step and optimizer
  std::vector<Logged> logs;
  std::vector<Forward> forwards;
  int steps = 0;                       // in all, as far as is known
  std::vector<std::string> left_over;  // the lines of the passes after the last step
  bool is_waiting = false;             // to be ended, under --steps
  std::string fault;                   // why the probe switched itself off
};

// The ranks of one run of one script that have left a trace, in order.
struct Job {
  std::vector<const RankTrace*> ranks;

  const RankTrace& first() const { return *ranks.front(); }
  bool is_whole() const { return std::ssize(ranks) == first().world_size; }
};

}  // namespace isoloss::conformance
