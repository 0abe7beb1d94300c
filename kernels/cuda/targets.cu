// The steps of the cross-entropy that touch a few numbers a row. One block does each, so its sums have a fixed order.
#include <cstdint>
#include <cstdio>

#include "isoloss/kernels/backend.h"
#include "isoloss/kernels/cross_entropy_math.h"
#include "isoloss/kernels/cuda/reduce.cuh"

namespace isoloss::kernels::cuda {
namespace {

struct Shared {
  Scratch<double> target_weights;
  Scratch<double> class_weights;
};

// To raise on the host it would have to be waited for. So it ends as PyTorch's own kernels do on a bad index.
__global__ void __launch_bounds__(kMaxThreads) targets_kernel(const __grid_constant__ TargetArgs args) {
  const Objective& objective = args.objective;
  double target_weights = 0;
  for (int64_t row = threadIdx.x; row < args.rows; row += blockDim.x) {
    const int64_t index = label_index(args, row);
    const int64_t label = index < 0 ? args.ignore_index : args.labels[index];
    args.targets[row] = label == args.ignore_index ? kIgnoredRow : label;
    if (label == args.ignore_index) continue;
    if (label < 0 || label >= objective.vocab_size) {
      printf("cross_entropy: labels must be in [0, %lld) or equal %lld, but labels.flatten()[%lld] is %lld\n",
             static_cast<long long>(objective.vocab_size), static_cast<long long>(args.ignore_index),
             static_cast<long long>(index), static_cast<long long>(label));
      __trap();
    }
    target_weights += weight_of(objective, label);
  }
  double class_weights = 0;
  for (int64_t i = threadIdx.x; objective.weight && i < objective.vocab_size; i += blockDim.x) {
    class_weights += objective.weight[i];
  }

  Shared& shared = *shared_memory<Shared>();
  target_weights = block_sum(target_weights, shared.target_weights);
  if (objective.weight) class_weights = block_sum(class_weights, shared.class_weights);
  if (threadIdx.x != 0) return;
  if (args.normalizer && !is_valid_normalizer(*args.normalizer, target_weights != 0)) {
    printf("cross_entropy: normalizer must be finite and positive, or 0 with no target, but it is %g\n",
           *args.normalizer);
    __trap();
  }
  *args.totals = totals_of(args, target_weights, class_weights);
}

__global__ void __launch_bounds__(kMaxThreads) finish_kernel(const __grid_constant__ FinishArgs args) {
  double sum = 0;
  for (int64_t row = threadIdx.x; row < args.rows; row += blockDim.x) {
    const double loss = finish_row(args, row);
    sum += loss;
    if (!args.reduce) args.loss[row] = static_cast<float>(loss);
  }
  if (!args.reduce) return;
  sum = block_sum(sum, *shared_memory<Scratch<double>>());
  if (threadIdx.x == 0) *args.loss = static_cast<float>(sum * args.totals->inverse_divisor);
}

int threads_for(int64_t items) {
  int threads = kWarpSize;
  while (threads < kMaxThreads && threads < items) threads *= 2;
  return threads;
}

void targets(const TargetArgs& args, const Queue& queue) {
  const int threads = threads_for(args.rows + (args.objective.weight ? args.objective.vocab_size : 0));
  launch(targets_kernel, {1, threads, sizeof(Shared)}, queue, args);
}

void finish(const FinishArgs& args, const Queue& queue) {
  launch(finish_kernel, {1, threads_for(args.rows), sizeof(Scratch<double>)}, queue, args);
}

}  // namespace

TargetKernels target_kernels() { return {targets, finish}; }

}  // namespace isoloss::kernels::cuda
