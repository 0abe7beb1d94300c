#include "isoloss/conformance/subject/protocol.h"

#include <bit>
#include <cmath>
#include <limits>

#include "isoloss/conformance/objectives/objectives.h"
#include "isoloss/conformance/subject/case_json.h"
#include "isoloss/conformance/subject/interruption.h"
#include "isoloss/conformance/subject/validity.h"

namespace isoloss::conformance {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossCase, dtype, rows, vocab, seed, spread, centre, masked, ignored, poisoned,
                                   strides, upstream, shards, uneven_shards, weight, label_smoothing, z_loss, softcap,
                                   reduction, ignore_index, shift, normalizer)

namespace {

using Json = nlohmann::json;
using Status = Observation::Status;

constexpr std::string_view kDigits = "0123456789abcdef";
constexpr size_t kDigitsPerValue = 8;

// Bytes come lowest first, and within a byte the high digit comes first.
constexpr unsigned shift_of_digit(size_t digit) { return 4 * (digit ^ 1U); }

std::string to_hex(const std::vector<double>& values) {
  std::string text(values.size() * kDigitsPerValue, '0');
  for (size_t i = 0; i < text.size(); ++i) {
    const auto bits = std::bit_cast<uint32_t>(static_cast<float>(values[i / kDigitsPerValue]));
    text[i] = kDigits[(bits >> shift_of_digit(i % kDigitsPerValue)) & 15U];
  }
  return text;
}

uint32_t digit_value(char digit) {
  if (digit >= '0' && digit <= '9') return digit - '0';
  if (digit >= 'a' && digit <= 'f') return digit - 'a' + 10;
  throw ProtocolError("a tensor holds something other than lower-case hex digits");
}

std::vector<double> from_hex(const std::string& text) {
  if (text.size() % kDigitsPerValue != 0) throw ProtocolError("a tensor does not hold a whole number of fp32 values");
  std::vector<double> values(text.size() / kDigitsPerValue);
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t bits = 0;
    for (size_t digit = 0; digit < kDigitsPerValue; ++digit) {
      bits |= digit_value(text[(i * kDigitsPerValue) + digit]) << shift_of_digit(digit);
    }
    values[i] = std::bit_cast<float>(bits);
  }
  return values;
}

Json encode_weights(const Weights& weights) {
  Json json = Json::object();
  for (const auto& [name, values] : weights) json[name] = to_hex(values);
  return json;
}

Weights decode_weights(const Json& json) {
  Weights weights;
  for (const auto& [name, hex] : json.items()) weights[name] = from_hex(hex.get_ref<const std::string&>());
  return weights;
}

Json encode_number(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

double decode_number(const Json& json) {
  if (json == "nan") return std::numeric_limits<double>::quiet_NaN();
  if (json == "inf") return std::numeric_limits<double>::infinity();
  if (json == "-inf") return -std::numeric_limits<double>::infinity();
  return json.get<double>();
}

StepObservation decode_step(const Json& json) {
  StepObservation step{.weights = decode_weights(json.at("weights"))};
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
  read("equal_counts", declaration.equal_counts);
  read("empty_step", declaration.empty_step);
  read("reduction", declaration.reduction);
  read("default_world", declaration.default_world);
  read("cases", declaration.cases);
  read("uniform_shapes", declaration.uniform_shapes);
  read("stages", declaration.stages);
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
  return fields.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

template <typename Decode>
auto parse(std::string_view line, Decode decode) {
  // Copying a JSON value recurses.
  const auto limit_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth > 64) throw ProtocolError("a message is nested deeper than 64");
    return true;
  };
  try {
    return decode(Json::parse(line, limit_depth));
  } catch (const Json::exception& error) {
    throw ProtocolError(error.what());
  }
}

void expect_loaded(const Json& reply) {
  if (reply.at("protocol") != kProtocolVersion) {
    throw ProtocolError("it speaks version " + reply.at("protocol").dump() + ", not " +
                        std::to_string(kProtocolVersion));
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

std::vector<CatalogueEntry> parse_list_reply(std::string_view line) {
  return parse(line, [](const Json& reply) {
    expect_loaded(reply);
    std::vector<CatalogueEntry> entries;
    for (const Json& entry : reply.at("subjects")) {
      entries.push_back({entry.at("name"), entry.at("summary"), entry.at("versions"), entry.value("problem", "")});
    }
    return entries;
  });
}

std::string load_request(const LoadRequest& load) {
  Json fields{{"subject", load.subject},
              {"device", load.device},
              {"max_world", load.max_world.value_or(0)},
              {"options", load.options}};
  if (load.is_loss) fields["loss"] = true;
  if (load.models) {
    fields["models"] = {{"folder", load.models->folder},
                        {"real_weights", load.models->real_weights},
                        {"trust_remote_code", load.models->trust_remote_code}};
  }
  return request("load", fields);
}

LoadReply parse_load_reply(std::string_view line) {
  return parse(line, [](const Json& reply) {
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
              {"weights", encode_weights(initial)},
              {"timeout", options.timeout.count()},
              {"fresh", options.fresh}};
  if (!task.name.empty()) fields["task"] = {{"name", task.name}, {"style", task.style}, {"shares", task.shares}};
  return request("run", fields);
}

Observation parse_run_reply(std::string_view line) {
  return parse(line, [](const Json& reply) {
    if (reply.at("status") == "lost") interrupt(reply.at("message"));
    Observation observed{status_named(reply.at("status")), reply.value("message", ""), reply.value("details", "")};
    observed.stranded = reply.value("stranded", false);
    observed.refused = reply.value("refused", false);
    if (observed.status != Status::kCompleted) return observed;
    for (const Json& rank : reply.at("ranks")) {
      std::vector<StepObservation>& steps = observed.ranks.emplace_back();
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
                             {"step", failure.step},
                             {"rank", failure.rank},
                             {"values", failure.values},
                             {"tolerance", failure.tolerance},
                             {"applied", failure.applied},
                             {"seconds", failure.seconds}}}});
}

std::optional<std::string> parse_repro_reply(std::string_view line) {
  return parse(line, [](const Json& reply) {
    return reply.at("status") == "ok" ? std::optional(reply.at("script").get<std::string>()) : std::nullopt;
  });
}

RunRequest parse_run_request(std::string_view line) {
  return parse(line, [](const Json& json) { return RunRequest{json.at("case"), decode_weights(json.at("weights"))}; });
}

std::string steps_to_json(const std::vector<StepObservation>& steps) {
  Json json = Json::array();
  for (const StepObservation& step : steps) {
    Json values = Json::object();
    for (const auto& [name, numbers] : step.values) {
      for (const double number : numbers) values[name].push_back(encode_number(number));
    }
    json.push_back({{"loss", step.loss ? encode_number(*step.loss) : Json()},
                    {"weights", encode_weights(step.weights)},
                    {"values", values},
                    {"texts", step.texts}});
  }
  return json.dump();
}

}  // namespace isoloss::conformance
