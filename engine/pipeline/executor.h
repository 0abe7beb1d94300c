#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "isoloss/engine/pipeline/grid.h"
#include "isoloss/engine/pipeline/plan.h"
#include "isoloss/engine/pipeline/schedule.h"
#include "isoloss/engine/pipeline/stage.h"

namespace isoloss::engine::pipeline {

// Every stage calls this. Returns, for each micro-batch, the inputs that this stage reads. They go before everything
// else, since one may be supplied at a later stage than its reader.
std::vector<Values> deliver_inputs(Grid& grid, const Wiring& wiring, const Plan& plan,
                                   const std::vector<Values>& supplied);

struct StageWork {
  const Stage& stage;
  std::function<void(const Values&)> backward_from_loss;  // on the last stage, with all that it reads and writes
  std::function<void()> after_backward;
};

// Every stage calls this, to run its row of the timetable. A failure stays in `grid`. Returns the most micro-batches
// that were live at once.
int64_t execute(Grid& grid, const Timetable& timetable, const Routes& routes, const StageWork& work,
                std::vector<Values> inputs);

}  // namespace isoloss::engine::pipeline
