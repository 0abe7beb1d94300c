#pragma once

#include <cstdint>

#include "isoloss/kernels/queue.h"

namespace isoloss::ops {

// Covers [0, rows) with calls of body(begin, end) in Torch's threads. Small work stays in the calling thread.
void parallel_rows(int64_t rows, int64_t row_size, const kernels::Queue::Body& body);

}  // namespace isoloss::ops
