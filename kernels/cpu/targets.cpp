// The steps of the cross-entropy that touch a few numbers a row. One thread adds in row order, so the result does not
// depend on the thread count.
#include <cstdint>
#include <stdexcept>
#include <string>

#include "isoloss/kernels/backend.h"
#include "isoloss/kernels/cross_entropy_math.h"

namespace isoloss::kernels::cpu {
namespace {

void targets(const TargetArgs& args, const Queue&) {
  const Objective& objective = args.objective;
  double target_weights = 0;
  for (int64_t row = 0; row < args.rows; ++row) {
    const int64_t index = label_index(args, row);
    args.targets[row] = kIgnoredRow;
    if (index < 0 || args.labels[index] == args.ignore_index) continue;
    const int64_t label = args.labels[index];
    if (label < 0 || label >= objective.vocab_size) {
      throw std::invalid_argument("cross_entropy: label " + std::to_string(label) + " is not a class");
    }
    args.targets[row] = label;
    target_weights += weight_of(objective, label);
  }
  if (args.normalizer && !is_valid_normalizer(*args.normalizer, target_weights != 0)) {
    throw std::invalid_argument("cross_entropy: the normalizer is " + std::to_string(*args.normalizer));
  }
  double class_weights = 0;
  for (int64_t i = 0; objective.weight && i < objective.vocab_size; ++i) class_weights += objective.weight[i];
  *args.totals = totals_of(args, target_weights, class_weights);
}

void finish(const FinishArgs& args, const Queue&) {
  double sum = 0;
  for (int64_t row = 0; row < args.rows; ++row) {
    const double loss = finish_row(args, row);
    sum += loss;
    if (!args.reduce) args.loss[row] = static_cast<float>(loss);
  }
  if (args.reduce) *args.loss = static_cast<float>(sum * args.totals->inverse_divisor);
}

}  // namespace

TargetKernels target_kernels() { return {targets, finish}; }

}  // namespace isoloss::kernels::cpu
