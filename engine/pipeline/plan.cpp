#include "isoloss/engine/pipeline/plan.h"

#include <algorithm>

#include "isoloss/engine/pipeline/encoding.h"

namespace isoloss::engine::pipeline {
namespace {

Window agreed_window(const Wiring& wiring, const std::vector<Supply>& supplies) {
  const auto first = std::ranges::find_if(supplies, [](const Supply& supply) { return !supply.terms.empty(); });
  TORCH_CHECK_VALUE(first != supplies.end(), "one stage must give the window, but none does");
  const std::string& giver = wiring.stages[first - supplies.begin()].label;
  Window window(first->terms);
  for (size_t stage = 0; stage < supplies.size(); ++stage) {
    const auto& [micro_batches, terms] = supplies[stage];
    const std::string& label = wiring.stages[stage].label;
    TORCH_CHECK_VALUE(terms.empty() || encode(terms) == encode(first->terms),
                      "stages must give the same window, but those of ", giver, " and ", label, " differ");
    TORCH_CHECK_VALUE(micro_batches.empty() || micro_batches.size() == window.length(),
                      "a stage must supply no micro-batch or the ", window.length(), " of the window of ", giver,
                      ", but ", label, " supplies ", micro_batches.size());
  }
  return window;
}

void check_micro_batch(const Wiring& wiring, const std::vector<Supply>& supplies, size_t index,
                       const std::set<std::string>& unbatched) {
  struct Seen {
    const InputType* input;
    const std::string* label;

    std::string text() const {
      return c10::str("'", input->name, "' at ", *label, " is ", input->dtype, at::IntArrayRef(input->sizes));
    }
  };
  std::map<std::string, Seen> copies;
  std::optional<Seen> batched;
  for (size_t stage = 0; stage < supplies.size(); ++stage) {
    if (supplies[stage].micro_batches.empty()) continue;
    for (const InputType& input : supplies[stage].micro_batches[index]) {
      const Seen seen{&input, &wiring.stages[stage].label};
      TORCH_CHECK_VALUE(!wiring.writers.contains(input.name), "a value must have one source, but '", input.name,
                        "' is supplied at ", *seen.label, " and written by ",
                        wiring.stages[wiring.writers.at(input.name)].label);
      if (!wiring.input_readers.contains(input.name)) continue;
      const Seen& copy = copies.try_emplace(input.name, seen).first->second;
      TORCH_CHECK_VALUE(copy.input->dtype == input.dtype && copy.input->sizes == input.sizes,
                        "copies of an input must be alike, but in micro-batch ", index, " ", copy.text(), " and ",
                        seen.text());
      if (input.sizes.empty() || unbatched.contains(input.name)) continue;
      if (!batched) batched = seen;
      TORCH_CHECK_VALUE(batched->input->sizes[0] == input.sizes[0],
                        "inputs must have one batch size unless they are `unbatched`, but in micro-batch ", index, " ",
                        batched->text(), " and ", seen.text());
    }
  }
}

std::set<int> suppliers_of(const std::string& name, const Wiring& wiring, const std::vector<Supply>& supplies) {
  std::set<int> suppliers;
  for (int stage = 0; stage < std::ssize(supplies); ++stage) {
    const auto& all = supplies[stage].micro_batches;
    const auto has_it = [&](const auto& inputs) { return std::ranges::count(inputs, name, &InputType::name) > 0; };
    if (std::ranges::none_of(all, has_it)) continue;
    const auto gap = std::ranges::find_if_not(all, has_it);
    TORCH_CHECK_VALUE(gap == all.end(), "an input must be in all of a stage's micro-batches or none, but '", name,
                      "' is missing from micro-batch ", gap - all.begin(), " at ", wiring.stages[stage].label);
    suppliers.insert(stage);
  }
  return suppliers;
}

}  // namespace

Wiring wire(std::vector<Declaration> stages) {
  Wiring wiring{.stages = std::move(stages)};
  const auto label = [&](int stage) { return wiring.stages[stage].label; };
  for (int stage = 0; stage < std::ssize(wiring.stages); ++stage) {
    for (const std::string& name : wiring.stages[stage].writes) {
      const auto [writer, is_new] = wiring.writers.try_emplace(name, stage);
      TORCH_CHECK_VALUE(is_new, "a value must have one source, but '", name, "' is written by ", label(writer->second),
                        " and by ", label(stage));
    }
  }
  for (int stage = 0; stage < std::ssize(wiring.stages); ++stage) {
    const Declaration& declared = wiring.stages[stage];
    std::set<std::string> needed(declared.reads.begin(), declared.reads.end());
    for (const std::string& name : declared.loss_reads) {
      if (std::ranges::count(declared.writes, name) == 0) needed.insert(name);
    }
    for (const std::string& name : needed) {
      const auto writer = wiring.writers.find(name);
      if (writer == wiring.writers.end()) {
        wiring.input_readers[name].insert(stage);
        continue;
      }
      TORCH_CHECK_VALUE(writer->second < stage, "values must flow to later stages, without a cycle, but ", label(stage),
                        " reads '", name, "', which ", label(writer->second), " writes");
      wiring.values[{writer->second, stage}].push_back(name);
    }
  }
  return wiring;
}

Supply supply_of(const std::vector<Values>& micro_batches, const std::optional<Window>& window) {
  Supply supply;
  if (window) supply.terms = window->terms();
  for (const Values& values : micro_batches) {
    std::vector<InputType>& inputs = supply.micro_batches.emplace_back();
    for (const auto& [name, tensor] : values) {
      if (tensor.defined()) inputs.push_back({name, tensor.scalar_type(), tensor.sizes().vec()});
    }
  }
  return supply;
}

Plan plan_step(const Wiring& wiring, const std::vector<Supply>& supplies, const std::set<std::string>& unbatched) {
  Plan plan{.window = agreed_window(wiring, supplies)};
  if (plan.window.length() == 0) return plan;
  for (const auto& [name, readers] : wiring.input_readers) {
    const std::set<int> suppliers = suppliers_of(name, wiring, supplies);
    for (const int reader : readers) {
      const Declaration& stage = wiring.stages[reader];
      TORCH_CHECK_VALUE(!suppliers.empty(), "a value must have a source, but nobody supplies or writes '", name,
                        "', which ", std::ranges::count(stage.reads, name) > 0 ? "" : "the loss at ", stage.label,
                        " reads");
      if (!suppliers.contains(reader)) plan.inputs[{*suppliers.begin(), reader}].push_back(name);
    }
  }
  for (size_t i = 0; i < plan.window.length(); ++i) check_micro_batch(wiring, supplies, i, unbatched);
  return plan;
}

}  // namespace isoloss::engine::pipeline
