#pragma once

#include <ATen/core/Tensor.h>

namespace isoloss::ops {

// An uninitialised contiguous tensor, on huge pages if it is large and the system has them.
// Faulting fresh memory in 4 KiB at a time takes longer than a kernel takes to fill it.
at::Tensor empty_on_huge_pages(at::IntArrayRef sizes, const at::TensorOptions& options);

}  // namespace isoloss::ops
