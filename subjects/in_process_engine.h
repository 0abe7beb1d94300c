#pragma once

#include "isoloss/conformance/subject/subject.h"

namespace isoloss::subjects {

// The engine with a thread for each rank. It needs no time-out, since its group detects deadlocks.
conformance::LoadedSubject load_in_process_engine(bool compute_fp32_loss = true);

}  // namespace isoloss::subjects
