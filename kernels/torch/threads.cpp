#include "isoloss/kernels/torch/threads.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#error "Compile this file with OpenMP: without it, at::parallel_for silently uses one thread."
#endif

namespace isoloss::ops {

// Ignored rows cost little and come in long stretches, so a thread takes another batch when it is done with one.
// Batches are long enough that two threads seldom fault in the same huge page.
void parallel_rows(int64_t rows, int64_t row_size, const kernels::Queue::Body& body) {
  constexpr int64_t kElementsWorthAThread = 32768;
  constexpr int64_t kBatchesAThread = 16;
  const int64_t threads = at::get_num_threads();
  const int64_t batch =
      std::max({int64_t{1}, kElementsWorthAThread / std::max<int64_t>(row_size, 1), rows / threads / kBatchesAThread});
  const int64_t starters = std::min(threads, (rows + batch - 1) / batch);
  std::atomic<int64_t> next = starters * batch;
  at::parallel_for(0, starters, 1, [&](int64_t first, int64_t last) {
    for (int64_t starter = first; starter < last; ++starter) {
      for (int64_t begin = starter * batch; begin < rows; begin = next.fetch_add(batch)) {
        body(begin, std::min(begin + batch, rows));
      }
    }
  });
}

}  // namespace isoloss::ops
