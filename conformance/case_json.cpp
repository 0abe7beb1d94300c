#include "isoloss/conformance/case_json.h"

#include "isoloss/conformance/protocol.h"

namespace isoloss::conformance {

// NOLINTBEGIN(misc-use-internal-linkage): the library finds these by argument-dependent lookup.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sample, input_ids, labels, attention_mask)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Model, vocab_size, hidden_size, intermediate_size, layers, heads, tied, seed)
// NOLINTEND(misc-use-internal-linkage)

Reduction reduction_named(const std::string& name) {
  for (const Reduction reduction : {Reduction::kTokenMean, Reduction::kBatchMean}) {
    if (name == name_of(reduction)) return reduction;
  }
  throw ProtocolError("unknown reduction '" + name + "'");
}

void to_json(nlohmann::json& json, const Case& c) {
  json = {{"model", c.model},
          {"lr", c.lr},
          {"reduction", name_of(c.reduction)},
          {"accumulation_steps", c.accumulation_steps},
          {"world_size", c.world_size()},
          {"steps", c.steps}};
}

void from_json(const nlohmann::json& json, Case& c) {
  json.at("model").get_to(c.model);
  json.at("lr").get_to(c.lr);
  c.reduction = reduction_named(json.at("reduction"));
  json.at("accumulation_steps").get_to(c.accumulation_steps);
  json.at("steps").get_to(c.steps);
}

}  // namespace isoloss::conformance
