// One block for each chunk of tokens or each pair, and one more for the mean. These losses move a few bytes a token, so
// their time is that of the two launches, and their loads are scalar.
#include <cstdint>
#include <cstdio>

#include "isoloss/kernels/backend.h"
#include "isoloss/kernels/cuda/load_store.cuh"
#include "isoloss/kernels/cuda/reduce.cuh"

namespace isoloss::kernels::cuda {
namespace {

constexpr int kThreads = 256;

struct Shared {
  Scratch<Share> share;
  Scratch<int64_t> position;
};

__device__ __forceinline__ float value_at(const Values& values, int64_t index) {
  if (values.dtype == Dtype::kFloat32) return static_cast<const float*>(values.data)[index];
  if (values.dtype == Dtype::kBfloat16) return widen(static_cast<const Bfloat16*>(values.data)[index]);
  return widen(static_cast<const Float16*>(values.data)[index]);
}

__device__ __forceinline__ Share block_share(Share mine) {
  return block_reduce(mine, Share{}, shared_memory<Shared>()->share,
                      [](Share share) { return Share{warp_sum(share.sum), warp_sum(share.count)}; });
}

struct Mean {
  MeanOutputs out;
  int64_t shares;
};

__global__ void __launch_bounds__(kThreads) mean_kernel(const __grid_constant__ Mean args) {
  Share total{};
  for (int64_t i = threadIdx.x; i < args.shares; i += kThreads) {
    total = {total.sum + args.out.shares[i].sum, total.count + args.out.shares[i].count};
  }
  total = block_share(total);
  if (threadIdx.x == 0) write_mean(args.out, total);
}

__global__ void __launch_bounds__(kThreads) ppo_kernel(const __grid_constant__ PpoArgs args) {
  const int64_t first = blockIdx.x * kPpoChunkSize;
  Share share{};
  for (int64_t i = first + threadIdx.x; i < first + kPpoChunkSize && i < args.tokens; i += kThreads) {
    TokenLoss loss{};
    if (args.response[i]) {
      loss = ppo_token_loss(args.loss, value_at(args.current, i), value_at(args.old, i), value_at(args.goal, i),
                            args.clip);
      share = {share.sum + loss.value, share.count + 1};
    }
    args.out.slopes[i] = loss.slope;
  }
  share = block_share(share);
  if (threadIdx.x == 0) args.out.shares[blockIdx.x] = share;
}

// The first position in [begin, end) that matches, or `end`.
template <class Matches>
__device__ __forceinline__ int64_t find_first(int64_t begin, int64_t end, Matches matches) {
  int64_t mine = begin + threadIdx.x;
  while (mine < end && !matches(mine)) mine += kThreads;
  const int64_t first = block_reduce(mine < end ? mine : end, end, shared_memory<Shared>()->position, [](int64_t at) {
    return warp_reduce(at, [](int64_t a, int64_t b) { return a < b ? a : b; });
  });
  __syncthreads();  // The next search uses the same scratch.
  return first;
}

__device__ __forceinline__ int64_t end_of(const PairwiseArgs& args, const int64_t* ids) {
  int64_t pad = -1;
  for (int64_t seen = 0; seen <= args.leading_pads && pad < args.length; ++seen) {
    pad = find_first(pad + 1, args.length, [&](int64_t i) { return ids[i] == args.pad_token; });
  }
  return pad;
}

__global__ void __launch_bounds__(kThreads) pairwise_kernel(const __grid_constant__ PairwiseArgs args) {
  const int64_t pair = blockIdx.x;
  const int64_t start = pair * args.length;
  const int64_t chosen_end = end_of(args, args.chosen_ids + start);
  const int64_t rejected_end = end_of(args, args.rejected_ids + start);
  const int64_t difference =
      find_first(0, args.length, [&](int64_t i) { return args.chosen_ids[start + i] != args.rejected_ids[start + i]; });
  const Span span = compared_span(difference, chosen_end, rejected_end, args.length);
  const int64_t size = span.end - span.begin;
  if (size == 0 && threadIdx.x == 0) {
    printf(
        "pairwise_reward_loss: a pair needs tokens to compare before pad token %lld ends it, but pair %lld has none\n",
        static_cast<long long>(args.pad_token), static_cast<long long>(pair));
    __trap();
  }

  double sum = 0;
  for (int64_t i = threadIdx.x; i < args.length; i += kThreads) {
    TokenLoss loss{};
    if (i >= span.begin && i < span.end) {
      loss = margin_loss(value_at(args.chosen, start + i) - value_at(args.rejected, start + i));
    }
    args.out.slopes[start + i] = loss.slope / static_cast<float>(size);
    sum += loss.value;
  }
  sum = block_share({sum, 0}).sum;
  if (threadIdx.x != 0) return;
  args.out.shares[pair] = {sum / static_cast<double>(size), 1};
  args.ends[pair] = chosen_end;
  args.ends[args.pairs + pair] = rejected_end;
}

template <class Args>
void launch_mean(void (*kernel)(Args), int64_t shares, const Args& args, const Queue& queue) {
  launch(kernel, {shares, kThreads, sizeof(Shared)}, queue, args);
  launch(mean_kernel, {1, kThreads, sizeof(Shared)}, queue, Mean{args.out, shares});
}

void ppo(const PpoArgs& args, const Queue& queue) {
  launch_mean(ppo_kernel, (args.tokens + kPpoChunkSize - 1) / kPpoChunkSize, args, queue);
}

void pairwise_reward(const PairwiseArgs& args, const Queue& queue) {
  launch_mean(pairwise_kernel, args.pairs, args, queue);
}

}  // namespace

RlhfKernels rlhf_kernels() { return {ppo, pairwise_reward}; }

}  // namespace isoloss::kernels::cuda
