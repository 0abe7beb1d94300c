#pragma once

#include <span>

#include "isoloss/kernels/multi_tensor_args.h"

// Each kernel works in the calling thread. A chunk's result depends on that chunk alone, so the caller may divide the
// chunks among threads in any way.
namespace isoloss::kernels::cpu {

// Multiplies each chunk's destination in place and gives its sum of squares. Squares of fp32 numbers cannot overflow a
// double, so a sum is finite exactly if the elements are. One read and one write, or only the read if the factor is 1.
void unscale_check_norm(std::span<const Chunk> chunks, float inverse_scale, double* sums_of_squares);

// destination = scale * source, plus the destination if `accumulate`. Otherwise the destination is never read.
void scale_accumulate(std::span<const Chunk> chunks, float scale, bool accumulate);

}  // namespace isoloss::kernels::cpu
