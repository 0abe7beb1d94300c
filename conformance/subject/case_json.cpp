#include "isoloss/conformance/subject/case_json.h"

#include "isoloss/conformance/objectives/objectives.h"

template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& to, const std::optional<T>& value) { to = value ? json(*value) : json(); }
  static void from_json(const json& from, std::optional<T>& value) {
    value = from.is_null() ? std::nullopt : std::optional(from.get<T>());
  }
};

namespace isoloss::conformance {

using Json = nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sample, input_ids, labels, attention_mask)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Model, vocab_size, hidden_size, intermediate_size, layers, heads, tied, skip, table,
                                   value_head, rare_parameter, overflows, returns, name, seed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Scaler, initial, growth_interval)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Pipeline, cuts, schedule, cargo, labels_at, mask_at, checkpoint, class_name)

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

}  // namespace

// All but the samples, which get their objective's further inputs.
#define ISOLOSS_CASE_FIELDS                                                                                           \
  model, objective, label_smoothing, reduction, dtype, master_weights, lr, lr_decay, momentum, max_grad_norm, scaler, \
      resume_after, evaluate, pipeline, uniform_shapes, accumulation_steps

// The library's macros expect these two names.
void to_json(Json& json, const Case& c) {
  auto [nlohmann_json_j, nlohmann_json_t] = std::tie(json, c);
  NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_TO, ISOLOSS_CASE_FIELDS))
  if (c.updates_per_rollout > 0) json["updates_per_rollout"] = c.updates_per_rollout;
  if (c.tensor > 1) json["tensor"] = c.tensor;
  if (c.context > 1) json["context"] = c.context;
  json["world_size"] = c.world_size();
  json["steps"] = encode(c, c.steps);
  for (const Term& term : terms_of(c.objective)) json["terms"][term.name] = term.weight;
}

void from_json(const Json& json, Case& c) {
  auto [nlohmann_json_j, nlohmann_json_t] = std::tie(json, c);
  NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_FROM, ISOLOSS_CASE_FIELDS, steps))
  c.updates_per_rollout = json.value("updates_per_rollout", 0);
  c.tensor = json.value("tensor", 1);
  c.context = json.value("context", 1);
}

}  // namespace isoloss::conformance
