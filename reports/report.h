#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace isoloss::reports {

enum class Verdict : uint8_t { kPass, kFail, kHang, kError, kUnsupported };

const char* name_of(Verdict verdict);

inline bool is_finding(Verdict verdict) { return verdict == Verdict::kFail || verdict == Verdict::kHang; }

struct Counterexample {
  std::string summary;    // the case in words
  std::string case_json;  // the case as the worker protocol spells it
  int step = 0;           // the first one that went wrong, from 0
  std::optional<double> expected;
  std::optional<double> observed;
};

// What the subject divided each micro-batch's summed loss by: term after term, and within a term rank after rank.
struct Divisors {
  std::string of;  // "loss" or "update"
  std::vector<double> observed;
  std::vector<double> expected;
  double residual = 0;  // the part of the observation that they leave unexplained
  bool fits = false;    // whether that is within the tolerance
};

struct Cause {
  std::string id;
  std::string explanation;
  std::string fix;
};

struct Diagnosis {
  std::vector<Cause> causes;  // none if no fault could be named
  std::optional<Divisors> divisors;
  std::string measurement;  // the divisors in words
};

// How a property fails. It tells two failures apart when neither has a named cause.
struct Symptom {
  // What is wrong: "loss", "update", "gradient", "steps" and so on, "hang", or "raises" and the exception's type.
  std::string kind;
  // How far a wrong value lies from the right one, relative to the right one. It is measured on a case that depends on
  // the property alone, so that it is the same for every seed. NaN if the value is not finite.
  std::optional<double> size;
};

// One case's reported loss, beside that of the unsplit batch.
struct LossPoint {
  int accumulation_steps = 1;
  int world_size = 1;
  double expected = 0;
  double observed = 0;
  bool holds = true;
};

// Of a watched run: one micro-batch's weight, or one logged loss, beside the right one.
struct StepPoint {
  int step = 1;
  int rank = 0;
  double expected = 0;
  double observed = 0;
  bool holds = true;
};

// Under `vary`: how far a layer's gradient under one split lies from the reference's, relative to that.
struct LayerPoint {
  std::string split;
  std::string layer;
  double difference = 0;
  bool holds = true;
};

// Whether the property judges a user's command, and no drawn cases.
inline bool is_of_a_command(const std::string& property) {
  return property.starts_with("watch/") || property.starts_with("vary/");
}

// The verdict on one property of one variant of a subject.
struct Result {
  std::string subject;
  std::string variant;
  std::string model;  // under --model
  std::string property;
  std::string reduction;
  Verdict verdict = Verdict::kError;
  int cases = 0;      // judged
  int discarded = 0;  // run, but without a trustworthy answer to compare with
  // Of the comparison that failed, or else of the one that came nearest to failing.
  double error = 0;
  double tolerance = 0;
  std::string message;  // what went wrong, or why nothing was judged
  std::string details;  // tracebacks and stacks
  std::optional<Counterexample> counterexample;
  std::optional<std::string> repro;
  std::optional<Diagnosis> diagnosis;
  std::optional<Symptom> symptom;  // of a finding; reports of the first release have none
  std::string script;              // the repro script: its body, and once it is saved all of it
  bool known = false;              // the known-failures file expects this finding
  std::vector<LossPoint> losses;
  std::vector<StepPoint> points;
  std::vector<LayerPoint> layers;
};

// The ids of the faults that a result names.
std::vector<std::string> faults_of(const Result& result);

struct SubjectInfo {
  std::string name;
  std::map<std::string, std::string> versions;
  std::vector<std::string> notes;
  std::optional<std::string> log;  // the file with what its workers printed
};

// What a replay must repeat of the command line.
struct Invocation {
  std::string python;
  std::string device = "cpu";
  std::vector<std::string> options;
  bool real_weights = false;
  double timeout = 60;
  std::string folder;        // where the subjects ran, if not in the current folder
  std::string objective;     // "own", or empty for the reference's
  std::string data;          // the function of --data
  std::string options_file;  // the pyproject.toml that gave the options, if one did
};

// One contender on one workload. A figure that was not measured is absent.
struct Benchmark {
  std::string name;
  std::string contender;
  std::string role = "ours";  // or "peer", or "limit" for a plain copy
  std::string device;
  int threads = 0;
  bool correct = true;
  std::string message;
  std::optional<double> seconds;  // the median
  std::optional<double> noise;    // half the distance between the quartiles, over the median
  std::optional<double> bytes_per_second;
  std::optional<double> peak_bytes;
  std::optional<double> error;
  std::optional<double> ratio_to_best_peer;  // its time over this one's
  std::optional<double> ratio_to_limit;      // this time over the copy's
};

struct Report {
  uint64_t seed = 0;
  bool partial = false;
  std::string partial_reason;
  std::vector<std::string> command;
  std::map<std::string, std::string> environment;
  Invocation invocation;
  std::vector<SubjectInfo> subjects;
  std::vector<Result> results;
  std::vector<std::string> stale_known_failures;
  std::vector<Benchmark> benchmarks;
};

enum ExitStatus : uint8_t { kNothingUnexpected = 0, kFinding = 1, kWrongUsage = 2, kNotChecked = 3 };

ExitStatus exit_status(const Report& report);

// Whether two findings on one property are the same failure. Known failures and `diff` both go by this.
// That of a finding. One that has no symptom of its own is known only by its verdict.
Symptom symptom_of(const Result& finding);

// "update off by 38%", "raises TypeError".
std::string symptom_text(const Symptom& symptom);

enum class Growth : uint8_t { kSmaller, kSame, kLarger };

// How the size of an error has changed, beyond what differs between machines. A size that is not finite is the largest.
// The size of a named fault is given more room, since some of those are made of rounding errors.
Growth growth(double was, double is, bool is_named);

}  // namespace isoloss::reports
