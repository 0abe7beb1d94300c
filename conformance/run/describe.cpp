#include "isoloss/conformance/run/describe.h"

#include <fmt/format.h>

#include <algorithm>

#include "isoloss/conformance/case/slices.h"
#include "isoloss/conformance/diagnosis/fit.h"
#include "isoloss/conformance/objectives/objectives.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using reports::counted;
using reports::listed;

std::string describe_counts(const Window& window) {
  std::vector<std::string> counts;
  for (const MicroBatch& micro_batch : window) counts.push_back(std::to_string(targets(micro_batch)));
  return listed(counts);
}

std::string describe_step(const Step& step) {
  const std::string length = counted(step.front().size(), "micro-batch", "micro-batches");
  const std::vector<const MicroBatch*> batches = micro_batches(step);
  const int first = targets(*batches.front());
  if (std::ranges::all_of(batches, [&](const MicroBatch* batch) { return targets(*batch) == first; })) {
    return fmt::format("{}{} with {}{}", length, step.size() > 1 ? " a rank" : "", counted(first, "target"),
                       batches.size() > 1 ? " each" : "");
  }
  if (step.size() == 1) return fmt::format("{} with {} targets", length, describe_counts(step.front()));
  std::vector<std::string> ranks;
  for (const Window& window : step) ranks.push_back(describe_counts(window));
  return fmt::format("{} a rank with {} targets", length, fmt::join(ranks, " | "));
}

std::string describe_data(const Case& c) {
  std::vector<std::string> parts;
  if (c.evaluate) {
    for (const Sample& sample : samples_in_order(c.steps.front())) parts.push_back(std::to_string(sample.targets()));
    return fmt::format("evaluation of {} with {} targets in batches of {}", counted(parts.size(), "sample"),
                       listed(parts), c.steps[0][0][0].size());
  }
  for (const Step& step : c.steps) {
    parts.push_back(describe_step(step) + (overflows(c, step) ? " and an overflow" : ""));
    if (std::ssize(parts) == c.resume_after) parts.back() += "; save and resume";
  }
  return fmt::format("{}", fmt::join(parts, "; then "));
}

std::string describe_supply(const char* input, Supply supply) {
  constexpr std::array kPlaces{"", "at the first stage only", "only where read", "at every stage"};
  return fmt::format(", {} given {}", input, kPlaces.at(static_cast<size_t>(supply)));
}

std::string describe_axes(const Case& c) {
  std::vector<std::string> parts;
  if (c.tensor > 1)
    parts.push_back(fmt::format("{} tensor ranks for a vocabulary of {}", c.tensor, c.model.vocab_size));
  if (c.context > 1) {
    parts.push_back(fmt::format("{} context ranks for blocks with {} targets{}", c.context,
                                fmt::join(block_targets(c, c.steps[0][0][0]), " : "),
                                has_target_at_edge(c) ? " and a target across an edge" : ""));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string describe_ranks(const Case& c) {
  if (!c.pipeline) return counted(c.replicas(), c.world_size() > c.replicas() ? "replica" : "rank");
  const Pipeline& pipeline = *c.pipeline;
  std::string text = fmt::format("{} under {}", counted(c.stages(), "stage"), name_of(pipeline.schedule));
  if (c.replicas() > 1) text += fmt::format(", {} replicas", c.replicas());
  if (pipeline.cargo) {
    constexpr std::array kValues{
        "a bool tensor",         "an integer tensor",       "a float tensor without a gradient",
        "a second float tensor", "a non-contiguous tensor", "an empty tensor",
        "a 0-d tensor"};
    text += fmt::format(", {} last at each boundary", kValues.at(static_cast<size_t>(*pipeline.cargo)));
  }
  if (pipeline.labels_at != Supply::kUsual) text += describe_supply("labels", pipeline.labels_at);
  if (pipeline.mask_at != Supply::kUsual) text += describe_supply("the mask", pipeline.mask_at);
  if (pipeline.checkpoint) text += ", activation checkpointing";
  if (pipeline.class_name) text += ", classes named " + *pipeline.class_name;
  if (!c.uniform_shapes) text += ", changing shapes";
  return text;
}

}  // namespace

std::string describe(const Case& c) {
  std::vector<std::string> parts{describe_data(c), describe_ranks(c)};
  const auto add = [&](bool applies, std::string text) {
    if (applies) parts.push_back(std::move(text));
  };
  add(c.tensor * c.context > 1, describe_axes(c));
  add(has_short_window(c), fmt::format("accumulation {}", c.accumulation_steps));
  add(c.dtype != Dtype::kFp32, name_of(c.dtype));
  const ObjectiveRecord& record = record_of(c.objective);
  const std::vector<double> counts = counts_in(c, c.steps[0]);
  add(!c.evaluate && has_short_batch(c),
      fmt::format("the last with {} of {} rows", c.steps[0][0].back().size(), c.steps[0][0].front().size()));
  add(c.objective != kCausalLm && record.has_reference, fmt::format("the {} loss", c.objective));
  add(record.has_answers, "a second answer to each prompt");
  add(!c.evaluate && c.objective != kAnswers && record.terms.size() == 1 && counts != counts_in(Case{}, c.steps[0]),
      fmt::format("micro-batches that count {:g} in its mean", fmt::join(counts, " : ")));
  add(c.updates_per_rollout > 1, "one rollout for all steps");
  add(c.label_smoothing != 0, fmt::format("label smoothing {:g}", c.label_smoothing));
  add(c.model.skip, "a value from the first stage to the last");
  add(c.model.tied, "tied embeddings");
  add(c.model.returns != Returns::kLogits, fmt::format("a model that returns a {}", name_of(c.model.returns)));
  add(c.model.value_head && c.objective == kCausalLm, "an unused output");
  add(c.model.rare_parameter, "a parameter that not every micro-batch uses");
  if (c.scaler)
    parts.push_back(
        fmt::format("{} fp16 factor {:g}", c.scaler->is_dynamic() ? "dynamic" : "static", c.scaler->initial));
  add(c.max_grad_norm.has_value(), fmt::format("clipping at {:g}", c.max_grad_norm.value_or(0)));
  add(c.momentum != 0, "momentum");
  add(c.lr_decay != 1, "a decaying learning rate");
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string describe(const LossCase& c) {
  std::vector<std::string> parts{fmt::format("{} x {} {} logits", c.rows, c.vocab, name_of(c.dtype))};
  if (c.spread != 1 || c.centre != 0) parts.front() += fmt::format(" within about {:g} of {:g}", c.spread, c.centre);
  const auto add_if = [&](bool applies, std::string part) {
    if (applies) parts.push_back(std::move(part));
  };
  add_if(c.masked > 0, "some of them -inf");
  add_if(c.strides != Strides::kDense,
         c.strides == Strides::kFar ? "the last row past element 2^31" : fmt::format("{} strides", name_of(c.strides)));
  add_if(c.ignored > 0, reports::counted(c.ignored, "ignored row") + (c.poisoned ? " of NaN" : ""));
  add_if(c.upstream != 1, fmt::format("upstream gradient {:g}", c.upstream));
  add_if(c.shards > 1, fmt::format("{} {}shards", c.shards, c.uneven_shards ? "uneven " : ""));
  add_if(c.weight, "class weights");
  add_if(c.label_smoothing != 0, fmt::format("label_smoothing={:g}", c.label_smoothing));
  add_if(c.z_loss != 0, fmt::format("z_loss={:g}", c.z_loss));
  add_if(c.softcap != 0, fmt::format("softcap={:g}", c.softcap));
  add_if(c.reduction != "mean", "reduction=" + c.reduction);
  add_if(c.ignore_index != kNoTarget, fmt::format("ignore_index={}", c.ignore_index));
  add_if(c.shift, "shift=True");
  add_if(c.normalizer != 0, fmt::format("normalizer={}", c.normalizer));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace isoloss::conformance
