#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "isoloss/conformance/diagnosis/failed_trial.h"

// Runs of a subject with one micro-batch a step on one rank, and no feature in use. Nothing is split there, so they
// show what the subject does as such. They are the same for every seed.
namespace isoloss::conformance {

// A row has a letter for each position: 't' for a target, 'x' for another token, and '.' for padding. These have no
// label near either end, so that all ways of shifting and of packing them agree on which targets there are.
using Rows = std::vector<std::string_view>;
inline constexpr std::string_view kRow = "xxtttttttx";
inline constexpr std::string_view kOneTarget = "xxtx";
inline constexpr std::string_view kPaddedRow = "...xxtttttttx";
inline constexpr std::string_view kSparseRow = "xxxxxxxttx";

// Each variation has other tokens and weights.
Case unsplit_case(const Declaration& declaration, const Rows& rows, int variation = 0, int steps = 1);

// Null unless the subject reported each step, with finite weights and a loss, and the first step has a right answer.
const Trial* run_unsplit(TrialCache& trials, const Rows& rows, int variation = 0, int steps = 1);

double reported_loss(const Trial& trial, size_t step = 0);

// The number by which the step's update is a multiple of `direction`, if it is one.
std::optional<double> factor_of(const Trial& trial, size_t step, const Weights& direction);

// The factors by which the step's update is a sum of the directions, if it is one.
std::optional<std::vector<double>> factors_of(const Trial& trial, size_t step, const std::vector<Weights>& directions);

// What a right subject would give in the step, had it been given these samples.
Evaluation evaluate_instead(TrialCache& trials, const Trial& trial, size_t step, const Step& samples);

// Whether the reported loss is the right one times a number that depends on the rows' layout alone.
bool has_proportional_loss(TrialCache& trials, const Rows& rows);

// The known faults that show without a split.
bool misaligns_labels(TrialCache& trials);
bool leaks_between_rows(TrialCache& trials);
bool couples_rows(TrialCache& trials);
bool rounds_loss_to_16_bits(TrialCache& trials);
bool rounds_gradient_to_16_bits(TrialCache& trials);

// Whether the loss errs by what 16 bits would lose, and to either side. An extra term errs to one side only.
bool has_noisy_loss(TrialCache& trials);

}  // namespace isoloss::conformance
