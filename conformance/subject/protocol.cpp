#include "isoloss/conformance/subject/protocol.h"

#include "isoloss/conformance/objectives/objectives.h"
#include "isoloss/conformance/subject/case_json.h"
#include "isoloss/conformance/subject/interruption.h"
#include "isoloss/conformance/subject/message.h"
#include "isoloss/conformance/subject/subject.h"

namespace isoloss::conformance {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossCase, dtype, rows, vocab, seed, spread, centre, masked, ignored, poisoned,
                                   strides, upstream, shards, uneven_shards, weight, label_smoothing, z_loss, softcap,
                                   reduction, ignore_index, shift, normalizer)

namespace {

using Json = nlohmann::json;
using Status = Trace::Status;

StepTrace decode_step(const Json& json) {
  StepTrace step{.weights = decode_tensors(json.at("weights"))};
  if (json.contains("gradient")) step.gradient = decode_tensors(json.at("gradient"));
  if (!json.at("loss").is_null()) step.loss = decode_number(json.at("loss"));
  step.texts = json.value("texts", step.texts);
  const Json values = json.value("values", Json::object());
  for (const auto& [name, numbers] : values.items()) {
    for (const Json& number : numbers) step.values[name].push_back(decode_number(number));
  }
  return step;
}

Declaration decode_declaration(const Json& json) {
  Declaration declaration;
  const auto read = [&](const char* key, auto& field) {
    if (json.contains(key) && !json.at(key).is_null()) json.at(key).get_to(field);
  };
  read("variant", declaration.variant);
  read("max_world", declaration.max_world);
  read("loss_resolution", declaration.loss_resolution);
  read("uniform_rows", declaration.uniform_rows);
  read("padding", declaration.padding);
  read("short_windows", declaration.short_windows);
  read("short_batches", declaration.short_batches);
  read("on_policy", declaration.on_policy);
  read("scores_answers", declaration.scores_answers);
  read("equal_counts", declaration.equal_counts);
  read("empty_step", declaration.empty_step);
  read("reduction", declaration.reduction);
  read("default_world", declaration.default_world);
  read("cases", declaration.cases);
  read("uniform_shapes", declaration.uniform_shapes);
  read("stages", declaration.stages);
  read("chunks", declaration.chunks);
  read("tensor", declaration.tensor);
  read("context", declaration.context);
  read("schedules", declaration.schedules);
  read("model", declaration.model);
  read("label_smoothing", declaration.label_smoothing);
  read("default", declaration.is_default);
  read("focus", declaration.focus);
  read("averages_means", declaration.averages_means);
  read("dtypes", declaration.dtypes);
  read("master_weights", declaration.master_weights);
  read("losses", declaration.losses);
  read("features", declaration.features);
  read("lacks", declaration.lacks);
  read("fixes", declaration.fixes);
  read("is_adapter", declaration.is_adapter);
  read("has_own_data", declaration.has_own_data);
  declaration.is_own_reference = json.value("objective", Json()) == "own";
  if (declaration.dtypes.empty() || declaration.losses.empty() || declaration.schedules.empty())
    throw ProtocolError("a variant has no dtype, no loss or no schedule");
  for (const Objective& loss : declaration.losses) {
    if (!is_objective(loss)) throw ProtocolError("unknown loss '" + loss + "'");
  }
  return declaration;
}

Status status_named(const std::string& name) {
  static const std::map<std::string, Status> kStatuses{{"ok", Status::kCompleted},
                                                       {"failed", Status::kFailed},
                                                       {"hang", Status::kHung},
                                                       {"unsupported", Status::kUnsupported},
                                                       {"error", Status::kError}};
  if (!kStatuses.contains(name)) throw ProtocolError("unknown status '" + name + "'");
  return kStatuses.at(name);
}

std::string request(const char* op, Json fields = Json::object()) {
  fields["protocol"] = kProtocolVersion;
  fields["op"] = op;
  return pack(std::move(fields));
}

template <typename Decode>
auto parse(std::string_view message, Decode decode) {
  try {
    return decode(unpack(message));
  } catch (const Json::exception& error) {
    throw ProtocolError(error.what());
  }
}

void expect_loaded(const Json& reply) {
  if (reply.at("protocol") != kProtocolVersion) {
    throw ProtocolError("it speaks protocol " + reply.at("protocol").dump() + ", and this isoloss speaks protocol " +
                        std::to_string(kProtocolVersion) + ", which passes tensors as safetensors; see CHANGELOG.md");
  }
  if (reply.at("status") == "ok") return;
  if (reply.at("status") == "lost") interrupt(reply.at("message"));
  throw LoadError(reply.at("status") == "usage" ? LoadError::Cause::kUsage : LoadError::Cause::kEnvironment,
                  reply.at("message"), reply.value("details", ""));
}

}  // namespace

std::string case_to_json(const Case& c) { return Json(c).dump(); }

Case case_from_json(std::string_view text) {
  Case c = parse(text, [](const Json& json) { return json.get<Case>(); });
  if (const auto reason = why_invalid(c)) throw ProtocolError(*reason);
  return c;
}

std::string case_to_json(const LossCase& c) { return Json(c).dump(); }

LossCase loss_case_from_json(std::string_view text) {
  LossCase c = parse(text, [](const Json& json) { return json.get<LossCase>(); });
  if (!c.is_valid()) throw ProtocolError("it has a size or an option out of range");
  return c;
}

std::string list_request() { return request("list"); }

std::vector<CatalogueEntry> parse_list_reply(std::string_view message) {
  return parse(message, [](const Json& reply) {
    expect_loaded(reply);
    std::vector<CatalogueEntry> entries;
    for (const Json& entry : reply.at("subjects")) {
      entries.push_back({entry.at("name"), entry.at("summary"), entry.at("versions"), entry.value("problem", ""),
                         entry.value("is_adapter", false)});
    }
    return entries;
  });
}

std::string load_request(const LoadRequest& load) {
  Json fields{{"subject", load.subject},
              {"device", load.device},
              {"max_world", load.max_world.value_or(0)},
              {"options", load.options}};
  if (load.is_own_reference) fields["objective"] = "own";
  if (!load.data.empty()) fields["data"] = load.data;
  if (load.is_loss) fields["loss"] = true;
  if (load.models) {
    fields["models"] = {{"folder", load.models->folder},
                        {"real_weights", load.models->real_weights},
                        {"trust_remote_code", load.models->trust_remote_code}};
  }
  return request("load", fields);
}

LoadReply parse_load_reply(std::string_view message) {
  return parse(message, [](const Json& reply) {
    expect_loaded(reply);
    LoadReply loaded;
    loaded.versions = reply.value("versions", loaded.versions);
    loaded.keywords = reply.value("keywords", loaded.keywords);
    loaded.is_ours = reply.value("is_ours", false);
    loaded.notes = reply.value("notes", loaded.notes);
    for (const Json& variant : reply.at("variants")) loaded.variants.push_back(decode_declaration(variant));
    return loaded;
  });
}

std::string run_request(const std::string& variant, const Case& c, const Weights& initial, const RunOptions& options,
                        const Task& task) {
  Json fields{{"variant", variant},
              {"case", c},
              {"weights", encode_tensors(initial)},
              {"timeout", options.timeout.count()},
              {"fresh", options.fresh}};
  if (!task.name.empty()) fields["task"] = {{"name", task.name}, {"style", task.style}, {"shares", task.shares}};
  return request("run", fields);
}

Trace parse_run_reply(std::string_view message) {
  return parse(message, [](const Json& reply) {
    if (reply.at("status") == "lost") interrupt(reply.at("message"));
    Trace observed{status_named(reply.at("status")), reply.value("message", ""), reply.value("details", "")};
    observed.stranded = reply.value("stranded", false);
    observed.refused = reply.value("refused", false);
    if (observed.status != Status::kCompleted) return observed;
    for (const Json& rank : reply.at("ranks")) {
      std::vector<StepTrace>& steps = observed.ranks.emplace_back();
      for (const Json& step : rank) steps.push_back(decode_step(step));
    }
    return observed;
  });
}

std::string repro_request(const std::string& variant, const Case& c, const ReproFacts& failure) {
  return request("repro", {{"variant", variant},
                           {"case", c},
                           {"failure",
                            {{"quantity", failure.quantity},
                             {"ending", failure.ending},
                             {"hung", failure.hung},
                             {"step", failure.step},
                             {"values", failure.values},
                             {"applied", failure.applied},
                             {"seconds", failure.seconds}}}});
}

std::optional<std::string> parse_repro_reply(std::string_view message) {
  return parse(message, [](const Json& reply) {
    return reply.at("status") == "ok" ? std::optional(reply.at("script").get<std::string>()) : std::nullopt;
  });
}

RunRequest parse_run_request(std::string_view message) {
  return parse(message,
               [](const Json& json) { return RunRequest{json.at("case"), decode_tensors(json.at("weights"))}; });
}

std::string steps_message(const std::vector<StepTrace>& steps) {
  Json json = Json::array();
  for (const StepTrace& step : steps) {
    Json values = Json::object();
    for (const auto& [name, numbers] : step.values) {
      for (const double number : numbers) values[name].push_back(encode_number(number));
    }
    json.push_back({{"loss", step.loss ? encode_number(*step.loss) : Json()},
                    {"weights", encode_tensors(step.weights)},
                    {"values", values},
                    {"texts", step.texts}});
  }
  return pack({{"steps", json}});
}

}  // namespace isoloss::conformance
