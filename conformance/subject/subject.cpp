#include "isoloss/conformance/subject/subject.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "isoloss/conformance/objectives/objectives.h"

namespace isoloss::conformance {
namespace {

bool has_one_count_for_each_term(const Case& c) {
  std::set<std::pair<size_t, int>> counts;
  const size_t terms = terms_of(c.objective).size();
  for (const Step& step : c.steps) {
    for (const MicroBatch* batch : micro_batches(step)) {
      for (size_t term = 0; term < terms; ++term) counts.emplace(term, count_of(c, term, *batch));
    }
  }
  return counts.size() == terms;
}

bool has_valid_answers(const Case& c) {
  if (!record_of(c.objective).has_answers) return c.updates_per_rollout == 0;
  const auto is_answered = [](const Step& step) {
    return std::ranges::all_of(samples_in_order(step), [](const Sample& sample) { return sample.targets() > 0; });
  };
  const bool is_one_rollout =
      std::ssize(c.steps) <= c.updates_per_rollout && std::ranges::count(c.steps, c.steps[0]) == std::ssize(c.steps);
  return std::ranges::all_of(c.steps, is_answered) && c.updates_per_rollout >= 0 &&
         (c.updates_per_rollout <= 1 || is_one_rollout);
}

constexpr int kMostRanks = 256;

bool is_valid(const Model& model) {
  const Model usual;
  const int width = model.table ? usual.vocab_size : usual.hidden_size;
  return (model.vocab_size == usual.vocab_size || (model.vocab_size == kEvenVocabulary && !model.table)) &&
         model.hidden_size == width && model.intermediate_size == usual.intermediate_size &&
         (model.table ? model.heads == 1 : model.heads == usual.heads || model.heads == 2 * usual.heads) &&
         model.layers >= 0 && model.layers <= kMostRanks && !(model.table && (model.tied || model.layers > 0)) &&
         model.seed >= 0 && model.seed <= 1'000'000'000;
}

bool is_valid(const Sample& sample, int vocab_size) {
  const auto is_token = [&](int token) { return 0 <= token && token < vocab_size; };
  const auto first = std::ranges::find(sample.attention_mask, 1);
  return sample.labels.size() == sample.input_ids.size() && sample.attention_mask.size() == sample.input_ids.size() &&
         sample.attention_mask.end() - first >= 2 && std::ranges::all_of(sample.input_ids, is_token) &&
         std::ranges::all_of(sample.labels, [&](int label) { return label == kNoTarget || is_token(label); }) &&
         std::ranges::all_of(sample.attention_mask, [](int kept) { return kept == 0 || kept == 1; });
}

bool has_valid_split(const Case& c) {
  if (c.steps.empty() || c.steps.front().empty() || (c.evaluate && c.steps.size() > 1) ||
      c.accumulation_steps > 100'000)
    return false;
  return c.replicas() <= kMostRanks / c.stages() && std::ranges::all_of(c.steps, [&](const Step& step) {
           return std::ssize(step) == c.replicas() && !step.front().empty() &&
                  std::ssize(step.front()) <= c.accumulation_steps &&
                  std::ranges::all_of(step, [&](const Window& window) {
                    return (c.evaluate || window.size() == step.front().size()) &&
                           std::ranges::none_of(window, &MicroBatch::empty);
                  });
         });
}

bool has_valid_axes(const Case& c) {
  if (c.tensor < 1 || c.context < 1 || c.model.heads % c.tensor != 0 || c.context > kMostRanks) return false;
  const bool is_plain =
      c.objective == kCausalLm && !c.model.table && c.model.returns == Returns::kLogits && !c.evaluate;
  return c.tensor * c.context == 1 || (is_plain && c.world_size() <= kMostRanks);
}

bool has_valid_settings(const Case& c) {
  const auto is_positive = [](double value) { return value > 0 && std::isfinite(value); };
  return is_positive(c.lr) && is_positive(c.lr_decay) && is_positive(c.max_grad_norm.value_or(1)) && c.momentum >= 0 &&
         c.label_smoothing >= 0 && c.label_smoothing < 1 && c.resume_after >= 0 &&
         (c.model.value_head || !record_of(c.objective).reads_values) &&
         (!c.scaler || (is_positive(c.scaler->initial) && c.scaler->growth_interval >= 0));
}

}  // namespace

bool Declaration::has(const Objective& loss) const { return std::ranges::count(losses, loss) > 0; }

bool Declaration::has(Dtype dtype) const { return std::ranges::count(dtypes, dtype) > 0; }

std::string Declaration::why_not(const std::string& name, const std::string& kind) const {
  return lacks.contains(name) ? lacks.at(name) : "the subject does not declare " + kind + " " + name;
}

bool admits(const Declaration& declaration, const Case& c) {
  if (c.world_size() > declaration.max_world) return false;
  if (c.tensor > declaration.tensor || c.context > declaration.context) return false;
  if (!has_valid_answers(c)) return false;
  if (declaration.one_step && c.steps.size() > 1) return false;
  if (c.resume_after >= std::ssize(c.steps)) return false;
  if ((declaration.uniform_rows || c.uniform_shapes) && !c.evaluate && !has_uniform_rows(c)) return false;
  if (declaration.padding == Padding::kRight && has_left_padding(c)) return false;
  if (!declaration.short_windows && has_short_window(c)) return false;
  if (declaration.equal_counts && !c.evaluate && !has_one_count_for_each_term(c)) return false;
  if (!declaration.empty_step && has_empty_step(c)) return false;
  // An empty micro-batch has no mean.
  return (c.reduction == Reduction::kTokenMean && c.model.returns == Returns::kLogits) || !has_empty_micro_batch(c);
}

std::optional<std::string> why_invalid(const Case& c) {
  if (!is_objective(c.objective)) return "its objective is none that isoloss knows";
  if (!is_valid(c.model)) return "its model is none that isoloss draws";
  if (!has_valid_settings(c)) return "its loss or optimizer has a setting out of range";
  if (!has_valid_split(c)) return "its steps are empty, ragged, or spread over more than 256 ranks";
  if (!has_valid_axes(c)) return "its tensor or context axis does not fit its model and its loss";
  if (c.pipeline && !c.pipeline->cuts.empty()) {
    const std::vector<int>& cuts = c.pipeline->cuts;
    if (!std::ranges::is_sorted(cuts) || cuts.front() < 0 || cuts.back() > c.model.layers)
      return "its cuts do not lie between its layers, in order";
  }
  for (const Step& step : c.steps) {
    for (const MicroBatch* batch : micro_batches(step)) {
      if (!std::ranges::all_of(*batch, [&](const Sample& sample) { return is_valid(sample, c.model.vocab_size); }))
        return "a sample has fewer than two tokens, lists of different lengths, or a token outside the vocabulary";
    }
  }
  if (!has_valid_answers(c)) return "a prompt has no answer, or the steps of a rollout differ";
  return std::nullopt;
}

}  // namespace isoloss::conformance
