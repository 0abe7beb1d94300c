// Faults that hold a loss, a count or a gradient in 16 bits.
#include <algorithm>
#include <cmath>
#include <utility>

#include "isoloss/conformance/diagnosis/hypotheses.h"
#include "isoloss/conformance/diagnosis/unsplit.h"
#include "isoloss/conformance/judge/judges.h"
#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

constexpr int kLargestExactCount = 256;  // in bf16

// The relative error of the loss or the update.
bool is_within(const Judgement& judgement, double error) {
  const double size = std::abs(judgement.expected.value_or(NAN));
  return judgement.observed &&
         judgement.error <= error * (judgement.aspect == Aspect::kLoss ? std::max(1.0, size) : size);
}

bool loss_is_within_roundings(const Trial& trial, Dtype dtype) {
  return is_within(judge_loss(trial), (4 + (2 * std::sqrt(trial.c.accumulation_steps))) * unit_rounding(dtype));
}

// Leaves each micro-batch a count that bf16 holds, as it then does every sum of them up to 8192.
void trim_counts(Case& c) {
  for_each_micro_batch(c, [](MicroBatch& batch) {
    int surplus = targets(batch) % 32;
    for (Sample& sample : batch) {
      for (int t = sample.length() - 1; t > 0 && surplus > 0; --t)
        surplus -= std::exchange(sample.labels[t], kNoTarget) != kNoTarget ? 1 : 0;
    }
  });
  // A micro-batch that had fewer takes the samples of the fullest.
  for (Step& step : c.steps) {
    const MicroBatch fullest = *std::ranges::max(micro_batches(step), {}, [](auto* batch) { return targets(*batch); });
    for (Window& window : step) {
      std::ranges::replace_if(window, [](const MicroBatch& batch) { return targets(batch) == 0; }, fullest);
    }
  }
}

bool count_rounded(const FailedTrial& failed) {
  const Aspect aspect = failed.judgement.aspect;
  return (aspect == Aspect::kLoss || aspect == Aspect::kUpdate) &&
         targets(failed.c().steps[failed.judgement.step]) > kLargestExactCount &&
         is_within(failed.judgement, 4 * unit_rounding(Dtype::kBf16)) && failed.is_cured_by(trim_counts);
}

// The logged number has only 16 bits. Or it errs by a few roundings in the model's dtype, and only with that dtype.
bool loss_low_precision(const FailedTrial& failed) {
  if (failed.judgement.aspect != Aspect::kLoss || count_rounded(failed)) return false;
  if (loss_is_within_roundings(failed.trial, Dtype::kBf16) && rounds_loss_to_16_bits(failed.trials)) return true;
  if (failed.c().dtype == Dtype::kFp32) return false;
  const bool is_rounding = failed.always([](const Trial& trial) {
    return trial.c.dtype == Dtype::kFp32 ? !judge_loss(trial).fails() : loss_is_within_roundings(trial, trial.c.dtype);
  });
  if (!is_rounding) return false;
  // A wrong weighting can err as little, but it does so in the same way for any tokens.
  if (const auto divisors = measure_divisors(failed); divisors && divisors->fits) return false;
  return !failed.trials.runner().declaration().has(Dtype::kFp32) || failed.is_right_in(failed.edited([](Case& c) {
    c.dtype = Dtype::kFp32;
    c.scaler.reset();
  }));
}

// A short window of one micro-batch again and again is right, and a long one is not. Each element of a rounded sum errs
// in its own way, whereas a lost micro-batch or a wrong divisor would change them all by one factor.
bool gradient_low_precision(const FailedTrial& failed) {
  if (failed.judgement.aspect != Aspect::kUpdate) return false;
  if (failed.c().dtype == Dtype::kFp32) {
    return is_within(failed.judgement, 16 * unit_rounding(Dtype::kBf16)) && rounds_gradient_to_16_bits(failed.trials);
  }
  if (failed.c().accumulation_steps < 8 || !failed.c().master_weights) return false;
  const MicroBatch batch = unsplit_case(failed.trials.runner().declaration(), {kRow}).steps[0][0][0];
  const auto repeated = [&](int length) {
    return failed.edited([&](Case& c) {
      c.steps = {Step(1, Window(length, batch))};
      c.accumulation_steps = length;
      c.resume_after = 0;
    });
  };
  if (!failed.is_right_in(repeated(3))) return false;
  const Trial trial = failed.trials.runner().run(repeated(512));
  if (!is_whole(trial) || !judge_update(trial).fails()) return false;
  const Weights update = observed_update(trial, 0);
  const Weights& right = trial.expected[0].update;
  const Weights nearest = scaled(right, dot(update, right) / dot(right, right));
  return distance(update, nearest) > 2 * unit_rounding(trial.c.dtype) * norm(update) &&
         distance(update, right) < 0.6 * norm(right);
}

}  // namespace

std::vector<Hypothesis> precision_hypotheses() {
  return {{"count-rounded", count_rounded},
          {"loss-low-precision", loss_low_precision},
          {"gradient-low-precision", gradient_low_precision}};
}

}  // namespace isoloss::conformance
