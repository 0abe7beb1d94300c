#include "isoloss/conformance/objective.h"

#include <algorithm>
#include <numeric>

namespace isoloss::conformance {
namespace {

// A repeatable number in [0, 1), on a grid too fine for bf16 and fp16 but exact in fp32.
double noise(const Case& c, int token, int purpose) {
  uint64_t bits = (static_cast<uint64_t>(c.model.seed) << 24U) + (token * 16ULL) + purpose + 1;
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 31U)) * 0xbf58476d1ce4e5b9;
  return static_cast<double>(bits >> 48U) / 65536;
}

// Never empty, and unrelated to the labels.
std::vector<double> value_mask(const Sample& sample) {
  std::vector<double> mask;
  for (int t = 0; t + 1 < sample.length(); ++t) {
    const bool is_first = t == 0 || sample.attention_mask[t - 1] == 0;
    mask.push_back(sample.attention_mask[t] != 0 && sample.attention_mask[t + 1] != 0 &&
                   (is_first || sample.input_ids[t] % 2 == 1));
  }
  return mask;
}

// The sample with other tokens at its targets, and sometimes one shorter. Without a target it is the sample itself.
std::vector<double> other_answer(const Case& c, const Sample& sample) {
  std::vector<double> ids(sample.input_ids.begin(), sample.input_ids.end());
  for (int t = 1; t < sample.length(); ++t) {
    if (sample.labels[t] == kNoTarget) continue;
    const bool is_last = t + 1 == sample.length() || sample.attention_mask[t + 1] == 0;
    ids[t] = is_last && sample.input_ids[t] % 2 == 0 ? kPadToken : (sample.input_ids[t] % (c.model.vocab_size - 1)) + 1;
  }
  return ids;
}

}  // namespace

std::vector<Term> terms_of(Objective objective) {
  if (objective == Objective::kTwoHeads) return {{"lm", 1}, {"value", 0.25}};
  return {{"loss", 1}};
}

bool reads_values(Objective objective) {
  return objective == Objective::kTwoHeads || objective == Objective::kPpoCritic || needs_unbroken_samples(objective);
}

bool needs_unbroken_samples(Objective objective) {
  return objective == Objective::kReward || objective == Objective::kAdvantages;
}

int count_of(const Case& c, size_t term, const MicroBatch& micro_batch) {
  if (c.objective == Objective::kReward) return static_cast<int>(micro_batch.size());
  if (term == 0) return targets(micro_batch);
  int count = 0;
  for (const Sample& sample : micro_batch) count += static_cast<int>(std::ranges::count(value_mask(sample), 1.0));
  return count;
}

PerMicroBatch right_shares(const Case& c, const Step& step) {
  const std::vector<const MicroBatch*> batches = micro_batches(step);
  PerMicroBatch shares;
  for (const Term& term : terms_of(c.objective)) {
    std::vector<double> counts;
    for (const MicroBatch* batch : batches) counts.push_back(count_of(c, shares.size(), *batch));
    const double total = std::reduce(counts.begin(), counts.end());
    std::vector<double>& row = shares.emplace_back();
    for (const double count : counts) {
      const double divisor = c.reduction == Reduction::kTokenMean ? total : count * static_cast<double>(counts.size());
      row.push_back(divisor == 0 ? 0 : term.weight / divisor);
    }
  }
  return shares;
}

double weighted_sum(const PerMicroBatch& shares, const PerMicroBatch& sums) {
  double total = 0;
  for (size_t term = 0; term < shares.size(); ++term) {
    total = std::inner_product(shares[term].begin(), shares[term].end(), sums[term].begin(), total);
  }
  return total;
}

std::map<std::string, std::vector<double>> inputs_of(const Case& c, const Sample& sample) {
  const auto copy = [](const std::vector<int>& values) { return std::vector<double>(values.begin(), values.end()); };
  std::map<std::string, std::vector<double>> inputs{{"input_ids", copy(sample.input_ids)},
                                                    {"labels", copy(sample.labels)},
                                                    {"attention_mask", copy(sample.attention_mask)}};
  const auto add = [&](const char* name, double low, double high) {
    const int purpose = static_cast<int>(inputs.size());
    std::vector<double>& values = inputs[name];
    for (int t = 1; t < sample.length(); ++t) {
      values.push_back(sample.attention_mask[t] * (low + ((high - low) * noise(c, sample.input_ids[t], purpose))));
    }
  };
  switch (c.objective) {
    case Objective::kCausalLm:
      break;
    case Objective::kTwoHeads:
      add("returns", -2, 2);
      inputs["value_mask"] = value_mask(sample);
      break;
    case Objective::kLogProbs:
      add("advantages", -1, 3);
      break;
    case Objective::kReward: {
      const bool swapped = sample.input_ids.front() % 2 == 0;
      inputs[swapped ? "rejected_ids" : "chosen_ids"] = inputs["input_ids"];
      inputs[swapped ? "chosen_ids" : "rejected_ids"] = other_answer(c, sample);
      break;
    }
    case Objective::kPpoActor:
      add("advantages", -2, 2);
      add("old_log_probs", -5, -3);
      break;
    case Objective::kPpoCritic:
      add("old_values", -1, 1);
      add("returns", -2, 2);
      break;
    case Objective::kAdvantages:
      add("reference_log_probs", -6, -2);
      inputs["score"] = {(16 * noise(c, sample.input_ids.front(), 0)) - 8};
      break;
  }
  return inputs;
}

InputKind kind_of_input(const std::string& name) {
  if (name.ends_with("_mask")) return InputKind::kMask;
  return name.ends_with("_ids") || name == "labels" ? InputKind::kIds : InputKind::kReal;
}

}  // namespace isoloss::conformance
