// One record for each objective. Its right loss is the file of its name in reference/objectives/.
#include <algorithm>
#include <cmath>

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

int count_once(const Sample& /*sample*/) { return 1; }
int count_twice(const Sample& /*sample*/) { return 2; }
int count_tokens(const Sample& sample) { return static_cast<int>(std::ranges::count(sample.attention_mask, 1)); }

// Classes have their token's parity, and their weights follow from that, so samples that are alike count alike.
int class_of(const Case& c, int token) { return c.model.special_token() - token; }
int weight_of(int token) { return token % 2 == 1 ? 3 : 1; }
int sequence_weight(const Sample& sample) { return weight_of(sample.input_ids.front()); }

int token_weights(const Sample& sample) {
  int sum = 0;
  for (int t = 1; t < sample.length(); ++t) sum += sample.labels[t] == kNoTarget ? 0 : weight_of(sample.labels[t]);
  return sum;
}

void add_class_weights(const Case& c, Inputs& inputs) {
  for (int each = 0; each < c.model.vocab_size; ++each) inputs["class_weights"].push_back(weight_of(each));
}

int other_length(const Sample& sample) { return (sample.targets() + 1) / 2; }
int count_both_answers(const Sample& sample) { return sample.targets() + other_length(sample); }

// The reference policy is a table, so that an adapter can build it as a model: after the token a, the logit of b is
// ((7a + b) mod V) / 16.
std::vector<double> reference_log_probs(const Case& c, const std::vector<double>& ids) {
  const int size = c.model.vocab_size;
  const double log_sum = std::log(std::expm1(size / 16.0) / std::expm1(1 / 16.0));
  std::vector<double> log_probs;
  for (size_t t = 1; t < ids.size(); ++t)
    log_probs.push_back(ids[t] == kPadToken ? 0 : (std::fmod((7 * ids[t - 1]) + ids[t], size) / 16) - log_sum);
  return log_probs;
}

// The other answer has other tokens, and half as many.
void add_other_answer(const Case& c, const Sample& sample, Inputs& inputs) {
  std::vector<double>& ids = inputs["other_ids"] = inputs["input_ids"];
  std::vector<double>& mask = inputs["other_mask"];
  int left = other_length(sample);
  for (int t = 1; t < sample.length(); ++t) {
    if (left == 0) ids[t] = kPadToken;
    mask.push_back(left > 0 && sample.labels[t] != kNoTarget);
    if (mask.back() == 0) continue;
    ids[t] = (sample.input_ids[t] % c.model.special_token()) + 1;
    --left;
  }
}

void add_pair(const Case& c, const Sample& sample, Inputs& inputs) {
  add_other_answer(c, sample, inputs);
  inputs["reference_log_probs"] = reference_log_probs(c, inputs["input_ids"]);
  inputs["other_reference_log_probs"] = reference_log_probs(c, inputs["other_ids"]);
}

void add_rewards(const Case& c, const Sample& sample, Inputs& inputs) {
  const int token = sample.input_ids.front();
  const double reward = noise(c, token, 0);
  inputs["rewards"] = {reward, reward + ((token % 2 == 0 ? 1 : -1) * (0.25 + noise(c, token, 1)))};
}

void add_group(const Case& c, const Sample& sample, Inputs& inputs) {
  add_pair(c, sample, inputs);
  add_rewards(c, sample, inputs);
  if (c.updates_per_rollout > 0) return;
  add_numbers(c, sample, inputs, "old_log_probs", -5, -3);
  add_numbers(c, sample, inputs, "other_old_log_probs", -5, -3);
}

ObjectiveRecord of_answers(const char* name, int (*count)(const Sample&), decltype(&add_pair) add_inputs) {
  return {.name = name,
          .terms = {{"loss", 1, count}},
          .needs_unbroken_samples = true,
          .has_answers = true,
          .add_inputs = add_inputs};
}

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
       .terms = {{"loss", 1, count_once}},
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
      {.name = "sequence-classes",
       .terms = {{"loss", 1, sequence_weight}},
       .needs_unbroken_samples = true,  // Its last token is found by counting.
       .add_inputs =
           [](const Case& c, const Sample& sample, Inputs& inputs) {
             inputs["class_ids"].push_back(class_of(c, sample.input_ids.front()));
             add_class_weights(c, inputs);
           }},
      {.name = "token-classes",
       .terms = {{"loss", 1, token_weights}},
       .add_inputs =
           [](const Case& c, const Sample& sample, Inputs& inputs) {
             for (int t = 1; t < sample.length(); ++t)
               inputs["class_ids"].push_back(sample.labels[t] == kNoTarget ? 0 : class_of(c, sample.labels[t]));
             add_class_weights(c, inputs);
           }},
      of_answers("dpo", count_once, add_pair),
      of_answers("grpo-token", count_both_answers, add_group),
      of_answers("grpo-sequence", count_twice, add_group),
      of_answers("grpo-constant", count_twice, add_group),
      {.name = "load-balancing",
       .is_coupled = true,
       .add_inputs =
           [](const Case& c, const Sample& /*sample*/, Inputs& inputs) {
             // It lies on a finer grid than the logits, so no two experts tie.
             for (int expert = 0; expert < 4; ++expert) inputs["router_bias"].push_back(noise(c, expert, 0));
           }},

      // A preference or policy loss of the subject's own.
      {.name = kAnswers,
       .terms = {{"loss", 1, count_once}},
       .needs_unbroken_samples = true,
       .has_answers = true,
       .has_reference = false,
       .add_inputs =
           [](const Case& c, const Sample& sample, Inputs& inputs) {
             add_other_answer(c, sample, inputs);
             add_rewards(c, sample, inputs);
           }},
      // The losses that a model of --model may have, besides one for each target.
      {.name = "per-sample",
       .terms = {{"loss", 1, count_once}},
       .needs_unbroken_samples = true,
       .has_reference = false},
      {.name = "batch-normalised",
       .terms = {{"loss", 1, count_once}},
       .needs_unbroken_samples = true,
       .is_coupled = true,
       .has_reference = false},
      {.name = "experts", .terms = {{"lm"}, {"router", 1, count_tokens}}, .is_coupled = true, .has_reference = false},
  };
  return kRecords;
}

}  // namespace isoloss::conformance
