#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "isoloss/conformance/case/loss_case.h"
#include "isoloss/conformance/subject/subject.h"

// The messages of the worker protocol. docs/adapters.md specifies them.
namespace isoloss::conformance {

inline constexpr int kProtocolVersion = 2;

// A message that does not follow the protocol.
class ProtocolError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A subject that cannot be loaded. The message names the cause and the remedy.
class LoadError : public std::runtime_error {
 public:
  enum class Cause : uint8_t { kUsage, kEnvironment };
  LoadError(Cause cause, const std::string& message, std::string details = "")
      : std::runtime_error(message), cause(cause), details(std::move(details)) {}

  Cause cause;
  std::string details;
};

struct CatalogueEntry {
  std::string name;
  std::string summary;
  std::map<std::string, std::string> versions;
  std::string problem;  // why it cannot run, with the remedy; empty if it can
  bool is_adapter = false;
};

// How workers get at the user's own models.
struct ModelSource {
  std::string folder;  // where the oracle leaves each model for the ranks
  bool real_weights = false;
  bool trust_remote_code = false;
};

// What a `run` request asks of the oracle's worker; docs/subjects.md lists the tasks.
struct Task {
  std::string name;
  std::string style;
  std::vector<std::vector<double>> shares;
};

struct LoadRequest {
  std::string subject;
  std::string device = "cpu";
  std::optional<int> max_world;      // as the user asked, so that too few GPUs are noticed at once
  std::vector<std::string> options;  // KEY=VALUE
  std::optional<ModelSource> models;
  bool is_loss = false;  // a loss function, and no training loop
  bool is_own_reference = false;
  std::string data;  // FILE.py:FUNCTION
};

struct LoadReply {
  std::map<std::string, std::string> versions;
  std::vector<std::string> notes;
  std::vector<Declaration> variants;
  // Of a loss function: its further arguments, and whether it is one of our ops.
  std::vector<std::string> keywords;
  bool is_ours = false;
};

std::string case_to_json(const Case& c);
Case case_from_json(std::string_view text);  // throws ProtocolError, also for a case that makes no sense

std::string case_to_json(const LossCase& c);
LossCase loss_case_from_json(std::string_view text);  // likewise

std::string list_request();
std::vector<CatalogueEntry> parse_list_reply(std::string_view message);

std::string load_request(const LoadRequest& load);
LoadReply parse_load_reply(std::string_view message);  // throws LoadError

std::string run_request(const std::string& variant, const Case& c, const Weights& initial, const RunOptions& options,
                        const Task& task = {});
Trace parse_run_reply(std::string_view message);  // throws Interrupted if the worker has lost a node

std::string repro_request(const std::string& variant, const Case& c, const ReproFacts& failure);
std::optional<std::string> parse_repro_reply(std::string_view message);

// The other end of `run`, for a rank that is written in C++.
struct RunRequest {
  Case c;
  Weights initial;
};
RunRequest parse_run_request(std::string_view message);
std::string steps_message(const std::vector<StepTrace>& steps);

}  // namespace isoloss::conformance
