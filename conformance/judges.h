#pragma once

#include "isoloss/conformance/property.h"

namespace isoloss::conformance {

// The loss that rank 0 logged for each step is the unsplit loss.
Judgement judge_loss(const Trial& trial);

// Every rank's weights moved by -lr times the unsplit gradient in each step.
Judgement judge_update(const Trial& trial);

// After each step, all ranks hold the same weights.
Judgement judge_replicas(const Trial& trial);

}  // namespace isoloss::conformance
