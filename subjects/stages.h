#pragma once

#include "isoloss/engine/pipeline/stage.h"
#include "isoloss/subjects/case_model.h"

namespace isoloss::subjects {

// One stage of the case's pipeline, as docs/your-loop.md describes it. `model` must outlive it.
engine::Stage make_stage(const conformance::Case& c, const CaseModel& model, int index);

// The part of the weights that this stage holds.
conformance::Weights weights_of_stage(const conformance::Case& c, conformance::Weights weights, int index);

// The inputs that the case hands to this stage.
engine::Values supplied(const conformance::Case& c, const Batch& batch, int index);

}  // namespace isoloss::subjects
