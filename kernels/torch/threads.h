#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace isoloss::ops {

// Divides [0, rows) among Torch's threads and calls body(begin, end) in each. Small work stays in the calling thread.
void parallel_rows(int64_t rows, int64_t row_size, c10::function_ref<void(int64_t, int64_t)> body);

}  // namespace isoloss::ops
