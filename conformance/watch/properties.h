// What `isoloss watch` demands of a job.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "isoloss/conformance/watch/model_parts.h"
#include "isoloss/conformance/watch/rules.h"
#include "isoloss/reports/report.h"

namespace isoloss::conformance {

inline constexpr const char* kWatchSuite = "watch";
inline constexpr const char* kWatchSummary = "A training run as it is, with `isoloss watch`";
inline constexpr const char* kWatchRun = "watch/run";

// What the properties share. They are judged in their order, and each may add to it.
struct Evidence {
  const ModelParts& parts;
  const Job& job;         // of their replicas
  std::string reduction;  // that the user has asked for, if any
  std::vector<FittedStep> steps;
  Steps main_term;
  Ruling ruling;
  std::vector<std::string> unseen;  // faults that this run could not have shown, in words
};

struct WatchProperty {
  const char* name;
  const char* claim;
  reports::Result (*judge)(Evidence&);
};

std::span<const WatchProperty> watch_properties();

struct JobVerdict {
  reports::SubjectInfo subject;
  std::vector<reports::Result> results;
};

// `failure` says how the command failed, if it did.
JobVerdict judge_job(const Job& job, const std::string& reduction, const std::string& failure);

reports::Result judge_gradient_path(Evidence& evidence);
reports::Result judge_token_weights(Evidence& evidence);
reports::Result judge_logged_loss(Evidence& evidence);
reports::Result judge_replica_weights(Evidence& evidence);
reports::Result judge_model_parts(Evidence& evidence);
reports::Result judge_samples(Evidence& evidence);
reports::Result judge_labels(Evidence& evidence);
reports::Result judge_precision(Evidence& evidence);
reports::Result judge_schedule(Evidence& evidence);

// For writing judges. `kind` is that of the symptom, and `line` is the user's line that called `backward`.
reports::Result passed(size_t steps, const std::string& what_was_seen);
reports::Result declined(const std::string& reason);
reports::Result failed(const std::string& kind, const std::string& message, const std::vector<std::string>& faults);
std::string called_at(const std::string& line);
std::string numbers_in_words(std::vector<double> values);

// The logs that may be a step's loss, by their source, name and line. Those with the most digits come first.
std::vector<std::vector<const Logged*>> series_of(const Job& job);
std::string name_of(const Logged& log);

}  // namespace isoloss::conformance
