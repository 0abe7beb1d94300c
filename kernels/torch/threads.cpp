#include "isoloss/kernels/torch/threads.h"

#include <ATen/Parallel.h>

#include <algorithm>

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#error "Compile this file with OpenMP: without it, at::parallel_for silently uses one thread."
#endif

namespace isoloss::ops {

void parallel_rows(int64_t rows, int64_t row_size, c10::function_ref<void(int64_t, int64_t)> body) {
  constexpr int64_t kElementsWorthAThread = 32768;
  at::parallel_for(0, rows, std::max<int64_t>(1, kElementsWorthAThread / row_size), body);
}

}  // namespace isoloss::ops
