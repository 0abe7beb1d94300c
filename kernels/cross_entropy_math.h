#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "isoloss/kernels/cross_entropy.h"
#include "isoloss/kernels/portable.h"

// With class weights w, smoothing e and lse = logsumexp(z), the loss of a row whose target is y is
//
//   (1 - e) w[y] (lse - z[y])  +  e mean(w (lse - z))  +  z_loss lse^2
namespace isoloss::kernels {

// The maximum is finite, so that logits of -inf add 0 to the sum and not NaN.
ISOLOSS_PORTABLE RowStats no_stats() { return {-FLT_MAX, 0, 0, 0}; }

ISOLOSS_PORTABLE float weight_of(const Objective& objective, int64_t index) {
  return objective.weight ? objective.weight[index] : 1.0F;
}

// The index of the label that a row predicts, or -1 for the last position of a shifted sequence.
ISOLOSS_PORTABLE int64_t label_index(const TargetArgs& args, int64_t row) {
  if (args.shifted_length == 0) return row;
  return (row + 1) % args.shifted_length == 0 ? -1 : row + 1;
}

// Targets whose weights add up to 0 count as none.
ISOLOSS_PORTABLE bool is_valid_normalizer(double normalizer, bool has_target) {
  return (normalizer > 0 && normalizer <= DBL_MAX) || (normalizer == 0 && !has_target);
}

// The sums of the weights of the targets and of all classes. A mean over no weight is 0, though smoothing and the
// z-loss give its rows a loss.
ISOLOSS_PORTABLE Totals totals_of(const TargetArgs& args, double target_weights, double class_weights) {
  const double divisor = !args.mean ? 1 : args.normalizer ? *args.normalizer : target_weights;
  return {divisor == 0 ? 0 : 1 / divisor,
          args.objective.weight ? class_weights / static_cast<double>(args.objective.vocab_size) : 1};
}

// Merges the row's shards, in their order. The loss is a double because it can overflow fp32 when the mean does not.
ISOLOSS_PORTABLE double finish_row(const FinishArgs& args, int64_t row) {
  const int64_t target = args.targets[row];
  if (target == kIgnoredRow) return 0;
  RowStats whole = args.stats[row];
  for (int64_t shard = 1; shard < args.shards; ++shard) {
    const RowStats part = args.stats[shard * args.rows + row];
    const double max = fmaxf(whole.max, part.max);
    whole = {static_cast<float>(max),
             static_cast<float>(whole.sum * exp(whole.max - max) + part.sum * exp(part.max - max)),
             whole.target + part.target, whole.mean + part.mean};
  }
  args.stats[row] = whole;

  const Objective& objective = args.objective;
  const double smoothing = objective.label_smoothing;
  const double log_sum = log(double{whole.sum});
  const double lse = whole.max + log_sum;
  double loss = (1 - smoothing) * weight_of(objective, target) * ((double{whole.max} - whole.target) + log_sum);
  if (smoothing != 0) loss += smoothing * (args.totals->mean_weight * lse - whole.mean);
  if (objective.z_loss != 0) loss += objective.z_loss * lse * lse;
  return loss;
}

// The gradient for the capped logit z of class c is factor * exp(z - max) - uniform * w[c], except at the target.
struct RowGradient {
  float max;
  float factor;
  float uniform;
  float at_target;
};

ISOLOSS_PORTABLE RowGradient row_gradient(const RowArgs& args, int64_t row, const RowStats& stats) {
  const Objective& objective = args.objective;
  const double upstream = args.upstream ? args.upstream[row * args.upstream_stride] : 1.0F;
  const auto scale = static_cast<float>(args.scale * upstream * args.totals->inverse_divisor);
  const float smoothing = objective.label_smoothing;
  const float weight = weight_of(objective, args.targets[row]);
  const float share = smoothing / static_cast<float>(objective.vocab_size);

  float of_softmax = (1 - smoothing) * weight;
  if (smoothing != 0) of_softmax += smoothing * static_cast<float>(args.totals->mean_weight);
  if (objective.z_loss != 0) of_softmax += 2 * objective.z_loss * (stats.max + logf(stats.sum));
  const float probability = expf(stats.target - stats.max) / stats.sum;
  return {stats.max, scale * (of_softmax / stats.sum), smoothing == 0 ? 0 : scale * share,
          scale * (of_softmax * probability - (1 - smoothing + share) * weight)};
}

// The derivative of softcap * tanh(x / softcap), from its value.
ISOLOSS_PORTABLE float softcap_slope(float capped, float softcap) {
  if (softcap == 0) return 1;
  const float ratio = capped / softcap;
  return 1 - ratio * ratio;
}

}  // namespace isoloss::kernels
