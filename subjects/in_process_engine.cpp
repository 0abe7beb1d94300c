#include "isoloss/subjects/in_process_engine.h"

#include <torch/version.h>

#include <algorithm>

#include "isoloss/conformance/objectives/objectives.h"
#include "isoloss/conformance/subject/process.h"
#include "isoloss/engine/comm/in_process.h"
#include "isoloss/subjects/engine_rank.h"

namespace isoloss::subjects {
namespace {

using conformance::MeshAxis;
using conformance::Trace;

class InProcessEngine : public conformance::Subject {
 public:
  explicit InProcessEngine(bool compute_fp32_loss) : compute_fp32_loss_(compute_fp32_loss) {
    std::ranges::copy(conformance::all<conformance::Feature>(),
                      std::inserter(declaration_.features, declaration_.features.end()));
    std::erase(declaration_.losses, conformance::kTwoHeads);  // which is a feature
  }

  const conformance::Declaration& declaration() const override { return declaration_; }

  Trace run(const conformance::Case& c, const conformance::Weights& initial,
            const conformance::RunOptions& /*options*/) override {
    Trace observed;
    observed.ranks.resize(c.world_size());
    std::optional<conformance::Scratch> scratch;
    if (c.resume_after > 0) scratch.emplace();
    try {
      engine::run_in_process(c.world_size(), [&](const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
        const int rank = group->getRank();
        const auto along = [&](MeshAxis axis) {
          return engine::in_process_subgroup(*group, c.mesh().along(axis, rank));
        };
        const EngineRank own{.replicas = along(MeshAxis::kReplica),
                             .stages = along(MeshAxis::kStage),
                             .axes = {.context = along(MeshAxis::kContext), .tensor = along(MeshAxis::kTensor)},
                             .folder = scratch ? scratch->path() : "",
                             .compute_fp32_loss = compute_fp32_loss_};
        observed.ranks[rank] = run_engine_rank(c, initial, own);
      });
    } catch (const engine::GroupError& error) {
      return {.status = Trace::Status::kHung, .message = error.what()};
    } catch (const c10::Error& error) {
      return {.status = Trace::Status::kFailed, .message = error.what_without_backtrace(), .details = error.what()};
    } catch (const std::exception& error) {
      return {.status = Trace::Status::kFailed, .message = error.what()};
    }
    return observed;
  }

 private:
  conformance::Declaration declaration_{.variant = "in-process",
                                        .default_world = 8,
                                        .empty_step = true,
                                        .dtypes = conformance::all<conformance::Dtype>(),
                                        .losses = conformance::all_objectives(),
                                        .stages = 4,
                                        .tensor = 4,
                                        .context = 4,
                                        .schedules = conformance::all<conformance::Schedule>(),
                                        .is_adapter = true};
  bool compute_fp32_loss_;
};

}  // namespace

conformance::LoadedSubject load_in_process_engine(bool compute_fp32_loss) {
  conformance::LoadedSubject loaded{.versions = {{"isoloss", ISOLOSS_VERSION}, {"torch", TORCH_VERSION}}};
  loaded.variants.push_back(std::make_unique<InProcessEngine>(compute_fp32_loss));
  return loaded;
}

}  // namespace isoloss::subjects
