#include "isoloss/conformance/subject/case_json.h"

#include "isoloss/conformance/objectives/objectives.h"

namespace isoloss::conformance {

using Json = nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sample, input_ids, labels, attention_mask)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Model, vocab_size, hidden_size, intermediate_size, layers, heads, tied, skip, table,
                                   value_head, rare_parameter, overflows, returns, name, seed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Scaler, initial, growth_interval)

namespace {

Json encode(const Case& c, const Sample& sample) {
  Json json;
  for (const auto& [name, values] : inputs_of(c, sample)) {
    json[name] =
        kind_of_input(name) == InputKind::kReal ? Json(values) : Json(std::vector<int>(values.begin(), values.end()));
  }
  return json;
}

// Steps, windows and micro-batches.
template <typename T>
Json encode(const Case& c, const std::vector<T>& items) {
  Json json = Json::array();
  for (const T& item : items) json.push_back(encode(c, item));
  return json;
}

template <typename T>
Json encode_optional(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

template <typename T>
void decode_optional(const Json& json, std::optional<T>& value) {
  if (!json.is_null()) value = json.get<T>();
}

}  // namespace

void to_json(Json& json, const Pipeline& pipeline) {
  json = {{"cuts", pipeline.cuts},
          {"schedule", pipeline.schedule},
          {"cargo", encode_optional(pipeline.cargo)},
          {"labels_at", pipeline.labels_at},
          {"mask_at", pipeline.mask_at},
          {"checkpoint", pipeline.checkpoint},
          {"class_name", encode_optional(pipeline.class_name)}};
}

void from_json(const Json& json, Pipeline& pipeline) {
  json.at("cuts").get_to(pipeline.cuts);
  json.at("schedule").get_to(pipeline.schedule);
  decode_optional(json.at("cargo"), pipeline.cargo);
  json.at("labels_at").get_to(pipeline.labels_at);
  json.at("mask_at").get_to(pipeline.mask_at);
  json.at("checkpoint").get_to(pipeline.checkpoint);
  decode_optional(json.at("class_name"), pipeline.class_name);
}

void to_json(Json& json, const Case& c) {
  json = {{"model", c.model},
          {"objective", c.objective},
          {"label_smoothing", c.label_smoothing},
          {"reduction", c.reduction},
          {"dtype", c.dtype},
          {"master_weights", c.master_weights},
          {"lr", c.lr},
          {"lr_decay", c.lr_decay},
          {"momentum", c.momentum},
          {"max_grad_norm", encode_optional(c.max_grad_norm)},
          {"scaler", encode_optional(c.scaler)},
          {"resume_after", c.resume_after},
          {"evaluate", c.evaluate},
          {"pipeline", encode_optional(c.pipeline)},
          {"uniform_shapes", c.uniform_shapes},
          {"accumulation_steps", c.accumulation_steps},
          {"world_size", c.world_size()},
          {"steps", encode(c, c.steps)}};
  for (const Term& term : terms_of(c.objective)) json["terms"][term.name] = term.weight;
}

void from_json(const Json& json, Case& c) {
  json.at("model").get_to(c.model);
  json.at("objective").get_to(c.objective);
  json.at("label_smoothing").get_to(c.label_smoothing);
  json.at("reduction").get_to(c.reduction);
  json.at("dtype").get_to(c.dtype);
  json.at("master_weights").get_to(c.master_weights);
  json.at("lr").get_to(c.lr);
  json.at("lr_decay").get_to(c.lr_decay);
  json.at("momentum").get_to(c.momentum);
  decode_optional(json.at("max_grad_norm"), c.max_grad_norm);
  decode_optional(json.at("scaler"), c.scaler);
  json.at("resume_after").get_to(c.resume_after);
  json.at("evaluate").get_to(c.evaluate);
  decode_optional(json.at("pipeline"), c.pipeline);
  json.at("uniform_shapes").get_to(c.uniform_shapes);
  json.at("accumulation_steps").get_to(c.accumulation_steps);
  json.at("steps").get_to(c.steps);
}

}  // namespace isoloss::conformance
