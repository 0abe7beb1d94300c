// The report as JSON. Each record lists its fields once, and that list serves both writing and reading. Absent values
// and empty texts are null, and numbers that JSON cannot spell are "nan", "inf" and "-inf".
#include "isoloss/reports/formats.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "isoloss/reports/files.h"

namespace isoloss::reports {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostMebibytes = 512;
constexpr int kMostDepth = 64;
constexpr const char* kSchema = "isoloss.report/1";

// The first `required` fields must be there.
#define ISOLOSS_FIELD(name) visit(#name, &Record::name, required-- > 0);
#define ISOLOSS_RECORD(Type, least, ...)                                  \
  void for_each_field(const Type& /*record*/, const auto& visit) {        \
    using Record = Type;                                                  \
    int required = least;                                                 \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(ISOLOSS_FIELD, __VA_ARGS__)) \
  }

ISOLOSS_RECORD(Counterexample, 0, summary, step, expected, observed)
ISOLOSS_RECORD(Divisors, 0, of, observed, expected, residual, fits)
ISOLOSS_RECORD(Cause, 1, id, explanation, fix)
ISOLOSS_RECORD(Diagnosis, 0, causes, measurement, divisors)
ISOLOSS_RECORD(Symptom, 1, kind, size)
ISOLOSS_RECORD(LossPoint, 0, accumulation_steps, world_size, expected, observed, holds)
ISOLOSS_RECORD(StepPoint, 0, step, rank, expected, observed, holds)
ISOLOSS_RECORD(LayerPoint, 0, split, layer, difference, holds)
ISOLOSS_RECORD(Result, 3, subject, property, verdict, variant, model, known, reduction, cases, discarded, error,
               tolerance, message, details, counterexample, repro, script, diagnosis, symptom, losses, points, layers)
ISOLOSS_RECORD(SubjectInfo, 1, name, versions, notes, log)
ISOLOSS_RECORD(Invocation, 0, python, device, options, real_weights, timeout, folder, objective, data, options_file)
ISOLOSS_RECORD(Benchmark, 1, name, contender, role, device, threads, correct, message, seconds, noise, bytes_per_second,
               peak_bytes, error, ratio_to_best_peer, ratio_to_limit)
ISOLOSS_RECORD(Report, 0, seed, partial, partial_reason, command, environment, invocation, subjects, results,
               stale_known_failures, benchmarks)

template <class T>
concept Optional = requires(T value) { value.has_value(); };
template <class T>
concept List = std::same_as<T, std::vector<typename T::value_type>>;
template <class T>
concept HasFields = requires(T value) { for_each_field(value, 0); };

// The two fields that every reader of the format may count on.
void add_summary(Json& json, const Diagnosis& diagnosis, const std::string& what_happened) {
  std::string message = what_happened + (diagnosis.measurement.empty() ? "." : ". " + diagnosis.measurement);
  for (const Cause& cause : diagnosis.causes) message += " " + cause.explanation + " " + cause.fix;
  json["fault"] = diagnosis.causes.empty() ? Json() : Json(diagnosis.causes.front().id);
  json["message"] = message;
}

template <class T>
Json encode(const T& value) {
  Json json;
  if constexpr (Optional<T>) {
    if (value) json = encode(*value);
  } else if constexpr (List<T>) {
    json = Json::array();
    for (const auto& item : value) json.push_back(encode(item));
  } else if constexpr (HasFields<T>) {
    if constexpr (std::same_as<T, Report>) json["schema"] = kSchema;
    for_each_field(value, [&](const char* name, auto field, bool is_required) {
      json[name] = encode(value.*field);
      if (json[name] == Json("") && !is_required) json[name] = nullptr;
    });
    if constexpr (std::same_as<T, Counterexample>) json["case"] = Json::parse(value.case_json);
    if constexpr (std::same_as<T, Result>) {
      if (value.diagnosis) add_summary(json["diagnosis"], *value.diagnosis, value.message);
    }
  } else if constexpr (std::same_as<T, Verdict>) {
    json = name_of(value);
  } else if constexpr (std::same_as<T, double>) {
    json = std::isfinite(value) ? Json(value) : Json(std::isnan(value) ? "nan" : fmt::format("{}", value));
  } else {
    json = value;
  }
  return json;
}

// `place` is the file's name and the way to the value.
template <class T>
void decode(const Json& json, T& value, const std::string& place) {
  const auto expect = [&](bool holds, const char* wanted) {
    if (holds) return;
    const std::string found = json.is_structured() ? fmt::format("an {}", json.type_name()) : json.dump(-1, ' ', true);
    throw InputError(fmt::format("{} must be {}, but is {:.40}", place, wanted, found));
  };
  if constexpr (Optional<T>) {
    decode(json, value.emplace(), place);
  } else if constexpr (List<T>) {
    expect(json.is_array(), "an array");
    for (size_t i = 0; i < json.size(); ++i) decode(json[i], value.emplace_back(), fmt::format("{}[{}]", place, i));
  } else if constexpr (HasFields<T>) {
    expect(json.is_object(), "an object");
    for_each_field(value, [&](const char* name, auto field, bool is_required) {
      if (json.contains(name) && !json[name].is_null()) return decode(json[name], value.*field, place + "." + name);
      if (is_required) throw InputError(fmt::format("{}.{} is missing", place, name));
    });
    // With its keys sorted, as the protocol spells it, so that equal cases are equal texts.
    if constexpr (std::same_as<T, Counterexample>) value.case_json = nlohmann::json(json.value("case", Json())).dump();
    if constexpr (std::same_as<T, Diagnosis>) {
      // A report that another tool wrote may have only the two fixed fields.
      const Json cause{{"id", json.value("fault", Json())}, {"explanation", json.value("message", Json())}};
      if (value.causes.empty() && !cause["id"].is_null()) decode(cause, value.causes.emplace_back(), place);
    }
  } else if constexpr (std::same_as<T, Verdict>) {
    value = Verdict::kPass;
    while (value < Verdict::kUnsupported && json != name_of(value)) value = Verdict(static_cast<int>(value) + 1);
    expect(json == name_of(value), "pass, fail, hang, error or unsupported");
  } else if constexpr (std::same_as<T, double>) {
    expect(json.is_number() || json == "nan" || json == "inf" || json == "-inf", "a number");
    value = json.is_number() ? json.get<double>() : std::stod(json.get<std::string>());
  } else if constexpr (std::same_as<T, bool>) {
    expect(json.is_boolean(), "true or false");
    json.get_to(value);
  } else if constexpr (std::integral<T>) {
    // A tool that reformats JSON may write 7 as 7.0, and a large seed with an exponent.
    constexpr T kMost = std::numeric_limits<T>::max();
    const double rough = json.is_number() ? json.get<double>() : -1;
    expect(rough >= 0 && rough <= static_cast<double>(kMost) && rough == std::floor(rough), "a whole number from 0");
    value = json.is_number_unsigned() || rough < 0x1p64 ? json.get<T>() : kMost;
  } else if constexpr (std::same_as<T, std::string>) {
    expect(json.is_string(), "text");
    json.get_to(value);
  } else {
    expect(json.is_object(), "an object");
    for (const auto& [key, text] : json.items()) value[key] = text.is_string() ? std::string(text) : text.dump();
  }
}

// Copying and printing a JSON value recurse, so the depth is limited before there is one. A callback of the parser
// could do that too, but takes quadratic time on a long array.
void limit_depth(std::string_view text, const std::string& name) {
  int depth = 0;
  bool in_text = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_text = !in_text;
    if (in_text) {
      if (text[i] == '\\') ++i;
    } else if (text[i] == ']' || text[i] == '}') {
      --depth;
    } else if ((text[i] == '[' || text[i] == '{') && ++depth > kMostDepth) {
      throw InputError(fmt::format("{}: line {}: nested deeper than the limit of {}", name,
                                   1 + std::ranges::count(text.substr(0, i), '\n'), kMostDepth));
    }
  }
}

Json parse_json(std::string_view text, const std::string& name) try {
  limit_depth(text, name);
  return Json::parse(text);
} catch (const Json::exception& error) {
  std::string_view cause = error.what();
  cause.remove_prefix(cause.find("] ") + 2);
  throw InputError(
      fmt::format("{}: not JSON, or cut short: {:.200}", name, cause.substr(0, cause.find("; last read"))));
}

}  // namespace

std::string to_json(const Report& report) {
  return encode(report).dump(1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

Report parse_report(std::string_view text, const std::string& name) {
  const Json json = parse_json(text, name);
  const std::string schema = json.contains("schema") && json["schema"].is_string() ? json["schema"] : "";
  if (!schema.starts_with("isoloss.report/")) {
    throw InputError(fmt::format("{}: .schema: not an isoloss report; give a file that --json wrote", name));
  }
  if (schema != kSchema) {
    throw InputError(
        fmt::format("{}: .schema: this release reads {}, not {:.40}; upgrade isoloss", name, kSchema, schema));
  }
  if (!json.contains("results") || json["results"].is_null()) throw InputError(name + ": .results is missing");
  Report report;
  decode(json, report, name + ": ");
  return report;
}

std::vector<Benchmark> parse_benchmarks(std::string_view text, const std::string& name) {
  Report report;
  decode(parse_json(text, name), report, name + ": ");
  return report.benchmarks;
}

Report read_report(const std::filesystem::path& path) {
  return parse_report(read_text(path, kMostMebibytes), path.string());
}

}  // namespace isoloss::reports
