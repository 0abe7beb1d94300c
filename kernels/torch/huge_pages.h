#pragma once

#include <ATen/core/Tensor.h>

namespace isoloss::ops {

// An uninitialised contiguous tensor of the same shape and dtype, on huge pages if it is large and the system has them.
// Faulting fresh memory in 4 KiB at a time takes longer than a kernel takes to fill it.
at::Tensor empty_on_huge_pages(const at::Tensor& like);

}  // namespace isoloss::ops
