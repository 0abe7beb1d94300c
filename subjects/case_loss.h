#pragma once

#include <vector>

#include "isoloss/conformance/subject/subject.h"
#include "isoloss/engine/engine.h"
#include "isoloss/subjects/case_model.h"

namespace isoloss::subjects {

// A case's loss, from the engine's own loss functions.
struct CaseLoss {
  const conformance::Case& c;
  bool compute_fp32_loss = true;
  engine::Axes axes;  // on a mesh, the labels are those that this rank's positions predict

  // Adds what needs a pass over the step without a gradient: the old policy's log-probabilities, or the experts'
  // counts.
  void add_first_pass(const engine::Engine& engine, const CaseModel& model, std::vector<Batch>& batches) const;
  engine::Window window(const std::vector<Batch>& batches) const;
  // Runs the model through the engine, and notes in `seen` what the model returned and what the engine gave.
  engine::Losses losses(const engine::Engine& engine, const CaseModel& model, const Batch& batch,
                        conformance::StepTrace& seen) const;
  // For every objective but those that run the model twice.
  engine::Losses losses(const Outputs& outputs, const Batch& batch) const;
};

}  // namespace isoloss::subjects
