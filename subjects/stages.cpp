#include "isoloss/subjects/stages.h"

#include <ATen/ATen.h>

#include <utility>

namespace isoloss::subjects {
namespace {

using conformance::Cargo;
using conformance::Case;
using conformance::Supply;

// Splits the hidden state into two values, the second of the given kind. Only both, intact, give it back.
std::pair<at::Tensor, at::Tensor> pack(Cargo kind, const at::Tensor& hidden) {
  const at::Tensor first = hidden.detach().slice(-1, 0, 1);
  const at::Tensor power = (first.abs() * 8).to(at::kLong) % 3;
  const std::vector<at::Tensor> halves = hidden.chunk(2, -1);
  switch (kind) {
    case Cargo::kBool:
      return {at::where(first > 0, hidden, -hidden), first > 0};
    case Cargo::kInteger:
      return {hidden * at::exp2(power), power};
    case Cargo::kFloat:
      return {hidden * at::exp2(power), at::exp2(power)};
    case Cargo::kScalar:
      return {hidden * at::exp2(power.sum() % 3), power.sum() % 3};
    case Cargo::kEmpty:
      return {hidden, hidden.slice(-1, 0, 0)};
    case Cargo::kStrided:
      return {halves[0], halves[1].transpose(1, 2).contiguous().transpose(1, 2)};
    default:
      return {halves[0].contiguous(), halves[1].contiguous()};
  }
}

at::Tensor unpack(Cargo kind, const at::Tensor& hidden, const at::Tensor& cargo) {
  if (kind == Cargo::kBool) return at::where(cargo, hidden, -hidden);
  if (kind == Cargo::kInteger || kind == Cargo::kScalar) return hidden / at::exp2(cargo);
  return kind == Cargo::kFloat ? hidden / cargo : at::cat({hidden, cargo}, -1);
}

struct Place {
  Place(const Case& c, int index)
      : is_first(index == 0),
        is_last(index == c.stages() - 1),
        begin(is_first ? 0 : c.pipeline->cuts[index - 1]),
        end(is_last ? c.model.layers : c.pipeline->cuts[index]) {}

  bool is_first;
  bool is_last;
  int begin;  // of its layers
  int end;
};

}  // namespace

engine::Stage make_stage(const Case& c, const CaseModel& model, int index) {
  const Place place(c, index);
  const std::optional<Cargo> cargo = c.pipeline->cargo;
  const std::string in = std::to_string(index - 1);
  const std::string out = std::to_string(index);
  const bool sends_embedded = c.model.skip && place.is_first && !place.is_last;

  engine::Stage stage{.name = c.pipeline->class_name.value_or(""), .checkpoint = c.pipeline->checkpoint};
  stage.reads = {place.is_first ? "input_ids" : "hidden_" + in};
  stage.writes = {place.is_last ? "logits" : "hidden_" + out};
  if (place.begin < place.end) stage.reads.emplace_back("attention_mask");
  if (cargo && !place.is_first) stage.reads.push_back("cargo_" + in);
  if (cargo && !place.is_last) stage.writes.push_back("cargo_" + out);
  if (c.model.skip && place.is_last && !place.is_first) stage.reads.emplace_back("embedded");
  if (sends_embedded) stage.writes.emplace_back("embedded");
  if (c.model.tied && place.is_first != place.is_last)
    stage.tied["embedding"] = model.parameter("model.embed_tokens.weight");

  stage.forward = [=, &model](const engine::Values& values) {
    at::Tensor hidden = place.is_first ? model.embed(values.at("input_ids")) : values.at("hidden_" + in);
    if (cargo && !place.is_first) hidden = unpack(*cargo, hidden, values.at("cargo_" + in));
    const at::Tensor embedded = values.contains("embedded") ? values.at("embedded") : hidden;
    for (int layer = place.begin; layer < place.end; ++layer)
      hidden = model.layer(layer, hidden, values.at("attention_mask"));
    if (place.is_last) return engine::Values{{"logits", model.logits(model.final_states(hidden, embedded))}};

    engine::Values written{{"hidden_" + out, hidden}};
    if (cargo) std::tie(written["hidden_" + out], written["cargo_" + out]) = pack(*cargo, hidden);
    if (sends_embedded) written["embedded"] = embedded;
    return written;
  };
  return stage;
}

conformance::Weights weights_of_stage(const Case& c, conformance::Weights weights, int index) {
  const Place place(c, index);
  const std::string layers = "model.layers.";
  std::erase_if(weights, [&](const auto& entry) {
    const std::string& name = entry.first;
    if (name == "model.embed_tokens.weight") return !place.is_first && !(c.model.tied && place.is_last);
    if (!name.starts_with(layers)) return !place.is_last;
    const int layer = std::stoi(name.substr(layers.size()));
    return layer < place.begin || layer >= place.end;
  });
  return weights;
}

engine::Values supplied(const Case& c, const Batch& batch, int index) {
  const Place place(c, index);
  engine::Values values;
  const auto hand_over = [&](const char* name, Supply supply, bool reads) {
    if (supply == Supply::kEverywhere || (supply == Supply::kReaders ? reads : place.is_first))
      values[name] = batch.at(name);
  };
  hand_over("input_ids", Supply::kFirst, place.is_first);
  hand_over("labels", c.pipeline->labels_at, place.is_last);
  hand_over("attention_mask", c.pipeline->mask_at, place.begin < place.end);
  return values;
}

}  // namespace isoloss::subjects
