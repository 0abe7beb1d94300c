// One record for each objective. Its right loss is the file of its name in reference/objectives/.
#include <algorithm>

#include "isoloss/conformance/objectives/objectives.h"

namespace isoloss::conformance {
namespace {

// A repeatable number in [0, 1), on a grid too fine for bf16 and fp16 but exact in fp32.
double noise(const Case& c, int token, int purpose) {
  uint64_t bits = (static_cast<uint64_t>(c.model.seed) << 24U) + (token * 16ULL) + purpose + 1;
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 31U)) * 0xbf58476d1ce4e5b9;
  return static_cast<double>(bits >> 48U) / 65536;
}

// The positions that the value term covers. There is always one, and they are unrelated to the labels.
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

// One number in [low, high) for each position that predicts, and 0 on padding.
void add_numbers(const Case& c, const Sample& sample, Inputs& inputs, const char* name, double low, double high) {
  const int purpose = static_cast<int>(inputs.size());
  std::vector<double>& values = inputs[name];
  for (int t = 1; t < sample.length(); ++t) {
    values.push_back(sample.attention_mask[t] * (low + ((high - low) * noise(c, sample.input_ids[t], purpose))));
  }
}

int count_values(const Sample& sample) { return static_cast<int>(std::ranges::count(value_mask(sample), 1.0)); }

}  // namespace

const std::vector<ObjectiveRecord>& objective_records() {
  static const std::vector<ObjectiveRecord> kRecords{
      {.name = kCausalLm},
      {.name = kTwoHeads,
       .terms = {{"lm"}, {"value", 0.25, count_values}},
       .reads_values = true,
       .add_inputs =
           [](const Case& c, const Sample& sample, Inputs& inputs) {
             add_numbers(c, sample, inputs, "returns", -2, 2);
             inputs["value_mask"] = value_mask(sample);
           }},
      {.name = "log-probs",
       .add_inputs = [](const Case& c, const Sample& sample,
                        Inputs& inputs) { add_numbers(c, sample, inputs, "advantages", -1, 3); }},
      {.name = "reward",
       .terms = {{"loss", 1, [](const Sample&) { return 1; }}},
       .reads_values = true,
       .needs_unbroken_samples = true,  // It takes a pad token for the end.
       .add_inputs =
           [](const Case& c, const Sample& sample, Inputs& inputs) {
             const bool swapped = sample.input_ids.front() % 2 == 0;
             inputs[swapped ? "rejected_ids" : "chosen_ids"] = inputs["input_ids"];
             inputs[swapped ? "chosen_ids" : "rejected_ids"] = other_answer(c, sample);
           }},
      {.name = "ppo-actor",
       .add_inputs =
           [](const Case& c, const Sample& sample, Inputs& inputs) {
             add_numbers(c, sample, inputs, "advantages", -2, 2);
             add_numbers(c, sample, inputs, "old_log_probs", -5, -3);
           }},
      {.name = "ppo-critic",
       .reads_values = true,
       .add_inputs =
           [](const Case& c, const Sample& sample, Inputs& inputs) {
             add_numbers(c, sample, inputs, "old_values", -1, 1);
             add_numbers(c, sample, inputs, "returns", -2, 2);
           }},
      {.name = "advantages",
       .reads_values = true,
       .needs_unbroken_samples = true,  // They are defined on a response without gaps.
       .add_inputs =
           [](const Case& c, const Sample& sample, Inputs& inputs) {
             add_numbers(c, sample, inputs, "reference_log_probs", -6, -2);
             inputs["score"] = {(16 * noise(c, sample.input_ids.front(), 0)) - 8};
           }},
  };
  return kRecords;
}

}  // namespace isoloss::conformance
