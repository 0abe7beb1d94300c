#pragma once

#include <memory>
#include <string>
#include <vector>

#include "isoloss/conformance/subject/process.h"
#include "isoloss/conformance/subject/protocol.h"
#include "isoloss/conformance/subject/subject.h"

namespace isoloss::conformance {

// The runner's end of the worker protocol, for one subject. A worker that is lost is replaced for the next case.
class Worker {
 public:
  Worker(std::vector<std::string> command, LoadRequest request)
      : command_(std::move(command)), request_(std::move(request)) {}

  // Starts the worker and has it import the subject. Throws LoadError. The variants must not outlive this object.
  LoadedSubject load();
  Trace run(const std::string& variant, const Case& c, const Weights& initial, const RunOptions& options,
            const Task& task = {});
  std::optional<std::string> script(const std::string& variant, const Case& c, const ReproFacts& failure);

  // `load`, `run` and `script` for a request whose JSON the caller has written.
  LoadReply start();
  Trace run(const std::string& request, int world_size, Seconds timeout);
  std::optional<std::string> script(const std::string& request);

  void stop() { process_.reset(); }

  // The end of what the worker and its ranks have printed.
  const std::string& log() const { return log_; }

 private:
  std::vector<std::string> command_;
  LoadRequest request_;
  std::string log_;
  std::unique_ptr<Process> process_;
};

// The named subjects that a worker knows. This imports no framework, so it is quick. Throws LoadError.
std::vector<CatalogueEntry> list_subjects(const std::vector<std::string>& command);

}  // namespace isoloss::conformance
