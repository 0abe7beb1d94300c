#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "isoloss/conformance/case/case.h"
#include "isoloss/conformance/trace/trace.h"

namespace isoloss::conformance {

using Seconds = std::chrono::duration<double>;

// What a subject can do beyond plain data-parallel training. docs/your-loop.md says what each asks of it.
enum class Feature : uint8_t {
  kOutputForms,
  kTwoHeads,
  kUnusedOutput,
  kUnusedParameter,
  kScaleLoss,
  kStaticScale,
  kDynamicScale,
  kClipping,
  kMomentum,
  kSchedule,
  kResume,
  kEvaluation,
  kTiedStages,
  kCheckpointing,
  kRollouts,
};
template <>
inline constexpr std::array kNames<Feature>{"output-forms", "two-heads",     "unused-output", "unused-parameter",
                                            "scale-loss",   "static-scale",  "dynamic-scale", "clipping",
                                            "momentum",     "schedule",      "resume",        "evaluation",
                                            "tied-stages",  "checkpointing", "rollouts"};

enum class Padding : uint8_t { kAny, kRight };
template <>
inline constexpr std::array kNames<Padding>{"any", "right"};

// What a subject promises, and which cases it can be given.
struct Declaration {
  std::string variant;             // empty for a subject that has only one
  bool is_default = true;          // otherwise it runs only when asked for by name
  std::vector<std::string> focus;  // patterns of the properties that it adds to the other variants; all if empty
  bool averages_means = false;     // it is known to take the mean of micro-batch means
  Reduction reduction = Reduction::kTokenMean;
  int max_world = std::numeric_limits<int>::max();
  int default_world = 4;        // the largest world size tried unless the user asks for another
  int cases = 6;                // drawn for each scenario unless the user asks for another number
  std::string model = "plain";  // how it calls the model: "plain" or "hf"
  double label_smoothing = 0;
  double loss_resolution = 0;   // the step to which the logged loss is rounded
  bool uniform_rows = false;    // every micro-batch of a run must have the same number of samples
  bool uniform_shapes = false;  // and the same length
  Padding padding = Padding::kAny;
  bool short_windows = true;                // the last window may be short
  bool short_batches = false;               // despite uniform_rows, the last micro-batch may have fewer
  bool on_policy = false;                   // it never takes old log-probabilities from the case
  bool scores_answers = false;              // so the classifier of --model must have one output
  bool equal_counts = false;                // every micro-batch of a run must have as many targets
  bool empty_step = false;                  // a step without any target logs 0 and leaves the weights alone
  std::vector<Dtype> dtypes{Dtype::kFp32};  // the first is the usual one
  bool master_weights = true;
  std::vector<Objective> losses{kCausalLm};
  int stages = 0;  // the most that it can run; 0 if it is no pipeline
  int chunks = 1;  // pieces of the model on each stage, which need a layer each
  int tensor = 1;  // the most ranks along that axis
  int context = 1;
  std::vector<Schedule> schedules{Schedule::kGpipe};
  std::set<Feature> features;
  std::map<std::string, std::string> lacks;  // the subject's own reason for not offering a feature, dtype or loss
  std::map<std::string, std::string> fixes;  // by a fault's id: the remedy that is particular to this subject
  bool is_adapter = false;                   // isoloss wrote this declaration, and not the user
  bool is_own_reference = false;
  bool has_own_data = false;  // so a case's samples only stand for the user's
  // Set by the runner under --model.
  std::optional<std::string> custom_model;
  bool one_step = false;

  bool has(Feature feature) const { return features.contains(feature); }
  bool has(const Objective& loss) const;
  bool has(Dtype dtype) const;
  std::string why_not(const std::string& name, const std::string& kind) const;
};

struct RunOptions {
  Seconds timeout{30};
  bool fresh = false;  // use processes that have run no other case
};

// What went wrong in a case, as far as a script that shows it must know. docs/adapters.md describes the fields.
struct ReproFacts {
  std::string quantity;
  std::string ending;  // how the run ended, unless it completed
  bool hung = false;
  int step = 0;
  std::vector<double> values;
  std::vector<int> applied;
  double seconds = 0;
};

// Training code under test. The runner knows nothing else about any subject.
class Subject {
 public:
  virtual ~Subject() = default;
  virtual const Declaration& declaration() const = 0;
  virtual Trace run(const Case& c, const Weights& initial, const RunOptions& options) = 0;
  // Python that shows the failure without isoloss, if the subject can write it.
  virtual std::optional<std::string> script(const Case& /*c*/, const ReproFacts& /*failure*/) { return std::nullopt; }
};

// A name on the command line, ready to run.
struct LoadedSubject {
  std::map<std::string, std::string> versions;
  std::vector<std::string> notes;  // what the user should know about how it was run
  std::vector<std::unique_ptr<Subject>> variants;
};

// Whether a subject that declares this may be given the case.
bool admits(const Declaration& declaration, const Case& c);

// Why a case that was read from a file cannot be run, if so. The rest of the code takes for granted that it can.
std::optional<std::string> why_invalid(const Case& c);

}  // namespace isoloss::conformance
