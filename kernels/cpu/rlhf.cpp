// These losses see one number a token where the cross-entropy sees a vocabulary, so their arithmetic is the scalar code
// that the GPU runs too. Only the conversion to fp32 is done on vectors, a block at a time.
#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "isoloss/kernels/backend.h"

namespace isoloss::kernels::cpu {
namespace {

std::vector<float> widened(const Values& values, int64_t first, int64_t count) {
  std::vector<float> wide(count);
  with_element(values.dtype, [&]<class T>(T) {
    const Run run{wide.data(), static_cast<const T*>(values.data) + first, count, Dtype::kFloat32, values.dtype};
    multi_tensor_kernels().scale_accumulate({&run, 1}, {}, false, {});
  });
  return wide;
}

void finish(const MeanOutputs& out, int64_t shares) {
  Share total{};
  for (int64_t i = 0; i < shares; ++i) total = {total.sum + out.shares[i].sum, total.count + out.shares[i].count};
  write_mean(out, total);
}

Share ppo_chunk(const PpoArgs& args, int64_t first) {
  const int64_t count = std::min(kPpoChunkSize, args.tokens - first);
  const std::vector<float> current = widened(args.current, first, count);
  const std::vector<float> old = widened(args.old, first, count);
  const std::vector<float> goal = widened(args.goal, first, count);
  Share share{};
  for (int64_t i = 0; i < count; ++i) {
    const bool counts = args.response[first + i];
    const TokenLoss loss = counts ? ppo_token_loss(args.loss, current[i], old[i], goal[i], args.clip) : TokenLoss{};
    args.out.slopes[first + i] = loss.slope;
    share = {share.sum + loss.value, share.count + counts};
  }
  return share;
}

void ppo(const PpoArgs& args, const Queue& queue) {
  const int64_t chunks = (args.tokens + kPpoChunkSize - 1) / kPpoChunkSize;
  queue.parallel(chunks, 4 * kPpoChunkSize, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) args.out.shares[chunk] = ppo_chunk(args, chunk * kPpoChunkSize);
  });
  finish(args.out, chunks);
}

int64_t end_of(const PairwiseArgs& args, const int64_t* ids) {
  int64_t pads = 0;
  return std::find_if(ids, ids + args.length,
                      [&](int64_t id) { return id == args.pad_token && ++pads > args.leading_pads; }) -
         ids;
}

// The count is 0 for a pair that is not valid.
Share pair_share(const PairwiseArgs& args, int64_t pair) {
  const int64_t start = pair * args.length;
  const int64_t* const chosen_ids = args.chosen_ids + start;
  const int64_t* const rejected_ids = args.rejected_ids + start;
  args.ends[pair] = end_of(args, chosen_ids);
  args.ends[args.pairs + pair] = end_of(args, rejected_ids);
  const int64_t difference = std::mismatch(chosen_ids, chosen_ids + args.length, rejected_ids).first - chosen_ids;
  const Span span = compared_span(difference, args.ends[pair], args.ends[args.pairs + pair], args.length);
  const int64_t size = span.end - span.begin;
  if (size == 0) return {};

  const std::vector<float> chosen = widened(args.chosen, start + span.begin, size);
  const std::vector<float> rejected = widened(args.rejected, start + span.begin, size);
  std::fill_n(args.out.slopes + start, args.length, 0.F);
  double sum = 0;
  for (int64_t i = 0; i < size; ++i) {
    const TokenLoss loss = margin_loss(chosen[i] - rejected[i]);
    args.out.slopes[start + span.begin + i] = loss.slope / static_cast<float>(size);
    sum += loss.value;
  }
  return {sum / static_cast<double>(size), 1};
}

void pairwise_reward(const PairwiseArgs& args, const Queue& queue) {
  queue.parallel(args.pairs, 4 * args.length, [&](int64_t begin, int64_t end) {
    for (int64_t pair = begin; pair < end; ++pair) args.out.shares[pair] = pair_share(args, pair);
  });
  for (int64_t pair = 0; pair < args.pairs; ++pair) {
    if (args.out.shares[pair].count != 0) continue;
    const bool empty = std::min(args.ends[pair], args.ends[args.pairs + pair]) == 0;
    throw std::invalid_argument("pairwise_reward_loss: a pair needs tokens to compare before pad token " +
                                std::to_string(args.pad_token) + " ends it, but pair " + std::to_string(pair) +
                                (empty ? " has an empty sequence" : " differs only after both ends") +
                                " (num_padding_at_beginning is " + std::to_string(args.leading_pads) + ")");
  }
  finish(args.out, args.pairs);
}

}  // namespace

RlhfKernels rlhf_kernels() { return {ppo, pairwise_reward}; }

}  // namespace isoloss::kernels::cpu
