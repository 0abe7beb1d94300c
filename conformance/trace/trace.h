#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {

// What one rank did in one step.
struct StepTrace {
  std::optional<double> loss;  // as it was logged
  Weights gradient;            // that the optimizer was given; empty if it got shards or copies, or did not step
  Weights weights;             // after the step
  // Whatever else a feature asks for, under the names of docs/adapters.md.
  std::map<std::string, std::vector<double>> values;
  std::map<std::string, std::string> texts;

  std::vector<double> numbers(const std::string& name) const {
    return values.contains(name) ? values.at(name) : std::vector<double>{};
  }
  std::string text(const std::string& name) const { return texts.contains(name) ? texts.at(name) : ""; }
};

// What a run did: all that judges and diagnosis know of it.
struct Trace {
  enum class Status : uint8_t {
    kCompleted,
    kFailed,       // the subject raised or died
    kHung,         // the subject deadlocked or ran out of time
    kUnsupported,  // the subject declined the case
    kError,        // the case could not be run, through no fault of the subject
  };

  Status status = Status::kCompleted;
  std::string message;  // one line, unless the case completed
  std::string details;  // tracebacks and stacks
  std::vector<std::vector<StepTrace>> ranks;
  // Of a failure: whether it left another rank waiting, and whether every rank raised.
  bool stranded = false;
  bool refused = false;
};

}  // namespace isoloss::conformance
