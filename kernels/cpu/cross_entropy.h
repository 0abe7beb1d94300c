#pragma once

#include <cstdint>

#include "isoloss/kernels/cross_entropy_args.h"

// Each kernel works on rows [begin, end) in the calling thread. A row's result depends on that row alone, so the caller
// may divide the rows among threads in any way.
namespace isoloss::kernels::cpu {

// One read of the logits. Losses are doubles because one row's loss can overflow fp32 when the mean does not.
void cross_entropy_forward(const CrossEntropyArgs& args, double* losses, SoftmaxState* states, int64_t begin,
                           int64_t end);

// One read and one write.
void cross_entropy_backward(const CrossEntropyArgs& args, const SoftmaxState* states,
                            const CrossEntropyGradient& gradient, int64_t begin, int64_t end);

// One read and one write in all: the gradient finds its row still in the cache.
void cross_entropy_and_grad(const CrossEntropyArgs& args, double* losses, const CrossEntropyGradient& gradient,
                            int64_t begin, int64_t end);

// Highway's name for the instruction set that these kernels dispatch to.
const char* instruction_set();

}  // namespace isoloss::kernels::cpu
