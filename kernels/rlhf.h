#pragma once

#include <cmath>
#include <cstdint>

#include "isoloss/kernels/portable.h"
#include "isoloss/kernels/queue.h"
#include "isoloss/kernels/rows.h"

// The pairwise reward loss and the PPO losses. Each kernel reads its inputs once, and leaves in fp32 the derivative of
// the summed loss for each token. The backward pass scales that, and so rounds the gradient once.
namespace isoloss::kernels {

// Adjacent elements.
struct Values {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
};

// What one chunk of tokens, or one pair, adds to a mean.
struct Share {
  double sum;
  double count;
};

struct MeanOutputs {
  Share* shares = nullptr;  // scratch: one for each chunk or pair
  float* slopes = nullptr;  // one for each token
  float* mean = nullptr;
  float* inverse_count = nullptr;
};

ISOLOSS_PORTABLE void write_mean(const MeanOutputs& out, const Share& total) {
  const double inverse = total.count == 0 ? 1 : 1 / total.count;
  *out.mean = static_cast<float>(total.sum * inverse);
  *out.inverse_count = static_cast<float>(inverse);
}

enum class PpoLoss { kActor, kCritic };

inline constexpr int64_t kPpoChunkSize = 4096;

struct PpoArgs {
  PpoLoss loss = PpoLoss::kActor;
  Values current;                  // log-probabilities, or values
  Values old;                      // the same, when the response was drawn
  Values goal;                     // advantages, or returns
  const bool* response = nullptr;  // nothing else is read
  int64_t tokens = 0;
  float clip = 0.2F;
  MeanOutputs out;
};

struct PairwiseArgs {
  const int64_t* chosen_ids = nullptr;  // [pairs, length], as are the next three
  const int64_t* rejected_ids = nullptr;
  Values chosen;
  Values rejected;
  int64_t pairs = 0;
  int64_t length = 0;
  int64_t pad_token = 0;
  int64_t leading_pads = 0;
  int64_t* ends = nullptr;  // [2, pairs]: the length of each chosen sequence, and then of each rejected one
  MeanOutputs out;          // the slopes are for the chosen rewards, and the opposite of those for the rejected
};

struct TokenLoss {
  float value;
  float slope;
};

// Written so that NaN in any argument reaches the value.
ISOLOSS_PORTABLE TokenLoss ppo_token_loss(PpoLoss loss, float current, float old, float goal, float clip) {
  const auto clamp = [](float x, float low, float high) { return x < low ? low : x > high ? high : x; };
  if (loss == PpoLoss::kActor) {
    const float ratio = expf(current - old);
    const float free = -goal * ratio;
    const float clipped = -goal * clamp(ratio, 1 - clip, 1 + clip);
    return clipped > free ? TokenLoss{clipped, 0} : TokenLoss{free, free};
  }
  const float step = current - old;
  const float free = current - goal;
  const float clipped = fabsf(step) <= clip ? free : (old - goal) + clamp(step, -clip, clip);
  return fabsf(clipped) <= fabsf(free) ? TokenLoss{free * free / 2, free} : TokenLoss{clipped * clipped / 2, 0};
}

// -logsigmoid(margin), which overflows on neither side.
ISOLOSS_PORTABLE TokenLoss margin_loss(float margin) {
  const float small = expf(-fabsf(margin));
  return {(margin < 0 ? -margin : 0) + log1pf(small), -(margin < 0 ? 1 : small) / (1 + small)};
}

// The positions that a pair compares. It is empty if the pair is not valid.
struct Span {
  int64_t begin;
  int64_t end;
};

// `difference` is the first position where the ids differ, or `length` if there is none.
ISOLOSS_PORTABLE Span compared_span(int64_t difference, int64_t chosen_end, int64_t rejected_end, int64_t length) {
  if (chosen_end == 0 || rejected_end == 0) return {0, 0};
  if (difference == length) return {length - 1, length};
  const int64_t end = chosen_end > rejected_end ? chosen_end : rejected_end;
  return {difference < end ? difference : end, end};
}

struct RlhfKernels {
  void (*ppo)(const PpoArgs&, const Queue&);
  // A pair with an empty span throws std::invalid_argument on a CPU, and prints its number and traps on a GPU.
  void (*pairwise_reward)(const PairwiseArgs&, const Queue&);
};

}  // namespace isoloss::kernels
