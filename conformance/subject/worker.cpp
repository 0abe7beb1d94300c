#include "isoloss/conformance/subject/worker.h"

#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

// A first import from a cold disk, or without byte code, can take minutes.
constexpr Seconds kLoadTimeout{600};
// The worker enforces a case's time-out itself. This is for starting ranks and for collecting their stacks.
constexpr Seconds kGrace{90};

// Runs `talk`, and reports whatever goes wrong with the worker itself as a LoadError.
template <typename Talk>
auto talking(const std::string& log, Talk talk) {
  try {
    return talk();
  } catch (const WorkerLost& lost) {
    throw LoadError(LoadError::Cause::kEnvironment, lost.what(), reports::last_lines(log));
  } catch (const ProtocolError& error) {
    throw LoadError(LoadError::Cause::kEnvironment, std::string("the worker broke the protocol: ") + error.what());
  }
}

class WorkerVariant : public Subject {
 public:
  WorkerVariant(Worker& worker, Declaration declaration) : worker_(worker), declaration_(std::move(declaration)) {}

  const Declaration& declaration() const override { return declaration_; }
  Trace run(const Case& c, const Weights& initial, const RunOptions& options) override {
    return worker_.run(declaration_.variant, c, initial, options);
  }
  std::optional<std::string> script(const Case& c, const ReproFacts& failure) override {
    return worker_.script(declaration_.variant, c, failure);
  }

 private:
  Worker& worker_;
  Declaration declaration_;
};

}  // namespace

LoadReply Worker::start() {
  return talking(log_, [&] {
    auto process = std::make_unique<Process>(command_, log_);
    LoadReply reply = parse_load_reply(process->exchange(load_request(request_), kLoadTimeout));
    process_ = std::move(process);
    return reply;
  });
}

LoadedSubject Worker::load() {
  const LoadReply reply = start();
  LoadedSubject loaded{.versions = reply.versions, .notes = reply.notes};
  for (const Declaration& variant : reply.variants) {
    loaded.variants.push_back(std::make_unique<WorkerVariant>(*this, variant));
  }
  return loaded;
}

Trace Worker::run(const std::string& variant, const Case& c, const Weights& initial, const RunOptions& options,
                  const Task& task) {
  return run(run_request(variant, c, initial, options, task), c.world_size(), options.timeout);
}

Trace Worker::run(const std::string& request, int world_size, Seconds timeout) {
  try {
    if (!process_) start();
    return talking(log_, [&] {
      Trace observed = parse_run_reply(process_->exchange(request, timeout + kGrace));
      if (observed.status == Trace::Status::kCompleted && std::ssize(observed.ranks) != world_size) {
        throw ProtocolError("its reply does not have one entry for each rank");
      }
      return observed;
    });
  } catch (const LoadError& error) {
    stop();
    return {.status = Trace::Status::kError, .message = error.what(), .details = error.details};
  }
}

std::optional<std::string> Worker::script(const std::string& variant, const Case& c, const ReproFacts& failure) {
  return script(repro_request(variant, c, failure));
}

std::optional<std::string> Worker::script(const std::string& request) {
  try {
    if (!process_) start();
    return talking(log_, [&] { return parse_repro_reply(process_->exchange(request, kGrace)); });
  } catch (const LoadError&) {
    stop();
    return std::nullopt;
  }
}

std::vector<CatalogueEntry> list_subjects(const std::vector<std::string>& command) {
  std::string log;
  return talking(log, [&] { return parse_list_reply(Process(command, log).exchange(list_request(), kGrace)); });
}

}  // namespace isoloss::conformance
