#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/case/mesh.h"
#include "isoloss/conformance/case/names.h"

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
using Step = std::vector<Window>;        // one window for each data-parallel replica

enum class Reduction : uint8_t {
  kTokenMean,  // the mean over all targets of the step
  kBatchMean,  // the mean of the micro-batches' means
};

template <>
inline constexpr std::array kNames<Reduction>{"token-mean", "batch-mean"};

enum class Dtype : uint8_t { kFp32, kBf16, kFp16 };
template <>
inline constexpr std::array kNames<Dtype>{"fp32", "bf16", "fp16"};

// The name of a record in objectives/. The suites and the diagnosis know these by name.
using Objective = std::string;
inline constexpr const char* kCausalLm = "causal-lm";
inline constexpr const char* kTwoHeads = "two-heads";
inline constexpr const char* kAnswers = "answers";

// All but the first take the labels and give their mean loss: alone, as (loss, logits), or as {"loss", "logits"}.
enum class Returns : uint8_t { kLogits, kScalar, kTuple, kDict };
template <>
inline constexpr std::array kNames<Returns>{"logits", "scalar", "tuple", "dict"};

// The case model. The vocabulary is odd, so that a vector kernel has a tail to handle.
struct Model {
  int vocab_size = 37;
  int hidden_size = 16;
  int intermediate_size = 24;
  int layers = 2;
  int heads = 2;
  bool tied = false;
  bool skip = false;            // the embeddings are added again before the last norm
  bool table = false;           // heads on a one-hot vector: outputs are exact in any dtype
  bool value_head = false;      // it returns (logits, values)
  bool rare_parameter = false;  // a parameter that only micro-batches with the special token use
  bool overflows = false;       // the gradient of a micro-batch with the special token is not finite
  Returns returns = Returns::kLogits;
  std::string name;  // of the user's own model, which then stands in for all the above
  int seed = 0;      // of the initial weights

  int special_token() const { return vocab_size - 1; }
  auto operator<=>(const Model&) const = default;
};

// For the cases that split the vocabulary over ranks, and are not about its remainder.
inline constexpr int kEvenVocabulary = 40;

struct Scaler {
  double initial = 1;
  int growth_interval = 0;  // 0 for a static factor

  bool is_dynamic() const { return growth_interval > 0; }
  bool operator==(const Scaler&) const = default;
};

enum class Schedule : uint8_t { kGpipe, kOneForwardOneBackward };
template <>
inline constexpr std::array kNames<Schedule>{"gpipe", "1f1b"};

// A second value that crosses each boundary beside the hidden state, which cannot be restored without it.
enum class Cargo : uint8_t { kBool, kInteger, kFloat, kGradient, kStrided, kEmpty, kScalar };
template <>
inline constexpr std::array kNames<Cargo>{"bool", "integer", "float", "gradient", "strided", "empty", "scalar"};

// Where an input is handed to a pipeline. The usual way is whichever the framework's manual shows.
enum class Supply : uint8_t { kUsual, kFirst, kReaders, kEverywhere };
template <>
inline constexpr std::array kNames<Supply>{"usual", "first", "readers", "everywhere"};

// The first stage has the embedding and the last the head.
struct Pipeline {
  std::vector<int> cuts;  // how many layers lie before each boundary
  Schedule schedule = Schedule::kGpipe;
  std::optional<Cargo> cargo;
  Supply labels_at = Supply::kUsual;
  Supply mask_at = Supply::kUsual;
  bool checkpoint = false;
  std::optional<std::string> class_name;  // of the stages and of whatever holds them

  // Whether an input is supplied in a way that the framework's manual may not offer. The subject may then refuse it, if
  // all ranks do so at once.
  bool is_probe() const { return labels_at != Supply::kUsual || mask_at != Supply::kUsual; }
  bool operator==(const Pipeline&) const = default;
};

// A few steps of SGD, and the way in which their samples are split.
struct Case {
  Model model;
  Objective objective = kCausalLm;
  double label_smoothing = 0;
  Reduction reduction = Reduction::kTokenMean;
  Dtype dtype = Dtype::kFp32;
  bool master_weights = true;  // the optimizer updates fp32 weights, whatever the dtype
  // Large enough that the weights' rounding does not swamp an update, small enough to keep later steps well
  // conditioned.
  double lr = 1.0 / 16;
  double lr_decay = 1;  // the factor after each step that is not skipped
  double momentum = 0;
  std::optional<double> max_grad_norm;
  std::optional<Scaler> scaler;
  int resume_after = 0;   // save after this many steps, start anew and load; 0 for never
  bool evaluate = false;  // one step without an update, in which ranks may have different numbers of batches
  // If positive, the subject's own policy gave the answers, so the samples bring no old log-probabilities. If above 1,
  // the case is one rollout, and each of its steps has the same samples.
  int updates_per_rollout = 0;
  std::optional<Pipeline> pipeline;
  int tensor = 1;  // see Mesh
  int context = 1;
  bool uniform_shapes = false;  // all micro-batches have the same rows, and are padded to the same length
  int accumulation_steps = 1;
  std::vector<Step> steps;

  int replicas() const { return static_cast<int>(steps.front().size()); }
  int stages() const { return pipeline ? static_cast<int>(pipeline->cuts.size()) + 1 : 1; }
  Mesh mesh() const { return {stages(), replicas(), context, tensor}; }
  int world_size() const { return mesh().size(); }
  bool operator==(const Case&) const = default;
};

int targets(const MicroBatch& micro_batch);
int targets(const Step& step);

// A step's micro-batches, rank after rank. Everything that is listed for each micro-batch has this order.
std::vector<const MicroBatch*> micro_batches(const Step& step);

void for_each_micro_batch(Case& c, const std::function<void(MicroBatch&)>& edit);

// The edges that a case can have.
bool has_uneven_counts(const Case& c);
bool has_empty_micro_batch(const Case& c);
bool has_empty_step(const Case& c);
bool has_short_window(const Case& c);
bool has_short_batch(const Case& c);  // one step on one rank, in which only the last micro-batch has fewer rows
bool has_uniform_rows(const Case& c);
bool has_left_padding(const Case& c);

bool overflows(const Case& c, const Step& step);

// A step's samples as a loader would hold them, which gives batch k to rank k mod W.
std::vector<Sample> samples_in_order(const Step& step);

// `c` as the evaluation of these samples, dealt out in that way.
Case as_evaluation(Case c, const std::vector<Sample>& samples, int batch_size, int world_size);

}  // namespace isoloss::conformance
