#include "isoloss/engine/comm/thread_limit.h"

#include <ATen/Parallel.h>
#include <dlfcn.h>

namespace isoloss::engine::comm {

void limit_intra_op_threads(int threads) {
  // Looked up at run time to reach the OpenMP and MKL that LibTorch brought, if any: linking OpenMP could load a
  // second.
  static const auto set_openmp = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
  static const auto set_mkl = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));
  // A thread's first query applies the process's default, which must not come after the limit.
  if (at::get_num_threads() <= threads) return;
  if (set_openmp) set_openmp(threads);
  if (set_mkl) set_mkl(threads);
}

}  // namespace isoloss::engine::comm
