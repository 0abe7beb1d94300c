#include "isoloss/subjects/in_process_engine.h"

#include <torch/version.h>

#include "isoloss/engine/comm/in_process.h"
#include "isoloss/subjects/engine_rank.h"

namespace isoloss::subjects {
namespace {

using conformance::Observation;

class InProcessEngine : public conformance::Subject {
 public:
  const conformance::Declaration& declaration() const override { return declaration_; }

  Observation run(const conformance::Case& c, const conformance::Weights& initial,
                  const conformance::RunOptions& /*options*/) override {
    Observation observed;
    observed.ranks.resize(c.world_size());
    try {
      engine::run_in_process(c.world_size(), [&](const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
        observed.ranks[group->getRank()] = run_engine_rank(c, initial, group);
      });
    } catch (const engine::GroupError& error) {
      return {.status = Observation::Status::kHung, .message = error.what()};
    } catch (const c10::Error& error) {
      return {
          .status = Observation::Status::kFailed, .message = error.what_without_backtrace(), .details = error.what()};
    } catch (const std::exception& error) {
      return {.status = Observation::Status::kFailed, .message = error.what()};
    }
    return observed;
  }

 private:
  conformance::Declaration declaration_{.variant = "in-process", .default_world = 8, .empty_step = true};
};

}  // namespace

conformance::LoadedSubject load_in_process_engine() {
  conformance::LoadedSubject loaded{.versions = {{"isoloss", ISOLOSS_VERSION}, {"torch", TORCH_VERSION}}};
  loaded.variants.push_back(std::make_unique<InProcessEngine>());
  return loaded;
}

}  // namespace isoloss::subjects
