#include "isoloss/kernels/torch/huge_pages.h"

#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include <cstdint>

namespace isoloss::ops {

at::Tensor empty_on_huge_pages(at::IntArrayRef sizes, const at::TensorOptions& options) {
  at::Tensor tensor = at::empty(sizes, options);
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (tensor.is_cpu() && tensor.nbytes() >= 2 * kHugePage) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.data_ptr());
    const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t end = (address + tensor.nbytes()) / kHugePage * kHugePage;
    // Only advice: if the system declines, ordinary pages serve.
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

}  // namespace isoloss::ops
