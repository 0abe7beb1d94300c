#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "isoloss/reports/input.h"
#include "isoloss/reports/json.h"

namespace isoloss::reports {
namespace {

using Json = nlohmann::json;

constexpr size_t kMostMebibytes = 512;
constexpr int kMostDepth = 64;

// A wrong value, with the way to it from the object that is being read.
struct Misfit : std::exception {
  Misfit(std::string place, std::string problem) : place(std::move(place)), problem(std::move(problem)) {}
  std::string place;
  std::string problem;
};

void expect(bool holds, const char* wanted, const Json& json) {
  if (holds) return;
  const std::string found =
      json.is_structured() ? fmt::format("an {}", json.type_name()) : json.dump(-1, ' ', true).substr(0, 40);
  throw Misfit("", fmt::format("must be {}, but is {}", wanted, found));
}

void decode(const Json& json, std::string& text) {
  expect(json.is_string(), "text", json);
  text = json.get_ref<const std::string&>();
}

void decode(const Json& json, bool& flag) {
  expect(json.is_boolean(), "true or false", json);
  flag = json.get<bool>();
}

void decode(const Json& json, double& number) {
  const bool is_named = json.is_string() && (json == "nan" || json == "inf" || json == "-inf");
  expect(json.is_number() || is_named, "a number", json);
  number = is_named ? std::stod(json.get<std::string>()) : json.get<double>();
}

// A tool that reformats JSON may write 7 as 7.0, and a large seed with an exponent.
void decode(const Json& json, uint64_t& number) {
  const double rough = json.is_number() ? json.get<double>() : -1;
  expect(rough >= 0 && rough <= 0x1p64 && rough == std::floor(rough), "a whole number from 0", json);
  number = json.is_number_unsigned() ? json.get<uint64_t>()
           : rough < 0x1p64          ? static_cast<uint64_t>(rough)
                                     : UINT64_MAX;
}

void decode(const Json& json, int& number) {
  uint64_t wide = 0;
  decode(json, wide);
  expect(wide <= INT32_MAX, "below 2^31", json);
  number = static_cast<int>(wide);
}

void decode(const Json& json, Verdict& verdict) {
  constexpr std::array kVerdicts{Verdict::kPass, Verdict::kFail, Verdict::kHang, Verdict::kError,
                                 Verdict::kUnsupported};
  std::string name;
  decode(json, name);
  const auto* const found = std::ranges::find_if(kVerdicts, [&](Verdict each) { return name == name_of(each); });
  expect(found != kVerdicts.end(), "pass, fail, hang, error or unsupported", json);
  verdict = *found;
}

void decode(const Json& json, Cause& cause);
void decode(const Json& json, Divisors& divisors);
void decode(const Json& json, Diagnosis& diagnosis);
void decode(const Json& json, Counterexample& counterexample);
void decode(const Json& json, Symptom& symptom);
void decode(const Json& json, LossPoint& point);
void decode(const Json& json, Benchmark& row);
void decode(const Json& json, Result& result);
void decode(const Json& json, SubjectInfo& subject);
void decode(const Json& json, Invocation& invocation);

template <typename T>
void decode(const Json& json, std::optional<T>& value) {
  decode(json, value.emplace());
}

template <typename T>
void decode(const Json& json, std::vector<T>& items) {
  expect(json.is_array(), "an array", json);
  items.reserve(json.size());
  try {
    for (const Json& item : json) decode(item, items.emplace_back());
  } catch (Misfit& misfit) {
    misfit.place = fmt::format("[{}]{}", items.size() - 1, misfit.place);
    throw;
  }
}

void decode(const Json& json, std::map<std::string, std::string>& texts);

// Leaves the value alone, and gives false, if the field is absent or null.
template <typename T>
bool read(const Json& object, const char* key, T& value) {
  expect(object.is_object(), "an object", object);
  const auto field = object.find(key);
  if (field == object.end() || field->is_null()) return false;
  try {
    decode(*field, value);
  } catch (Misfit& misfit) {
    misfit.place = fmt::format(".{}{}", key, misfit.place);
    throw;
  }
  return true;
}

template <typename T>
void require(const Json& object, const char* key, T& value) {
  if (!read(object, key, value)) throw Misfit(fmt::format(".{}", key), "is missing");
}

void decode(const Json& json, std::map<std::string, std::string>& texts) {
  expect(json.is_object(), "an object", json);
  for (const auto& [key, value] : json.items())
    texts[key] = value.is_string() ? value.get<std::string>() : value.dump();
}

void decode(const Json& json, Cause& cause) {
  require(json, "id", cause.id);
  read(json, "explanation", cause.explanation);
  read(json, "fix", cause.fix);
}

void decode(const Json& json, Divisors& divisors) {
  read(json, "of", divisors.of);
  read(json, "observed", divisors.observed);
  read(json, "expected", divisors.expected);
  read(json, "residual", divisors.residual);
  read(json, "fits", divisors.fits);
}

void decode(const Json& json, Diagnosis& diagnosis) {
  // A report that another tool wrote may have only the two fixed fields.
  if (Cause cause; !read(json, "causes", diagnosis.causes) && read(json, "fault", cause.id)) {
    read(json, "message", cause.explanation);
    diagnosis.causes = {cause};
  }
  read(json, "divisors", diagnosis.divisors);
  read(json, "measurement", diagnosis.measurement);
}

void decode(const Json& json, Counterexample& counterexample) {
  read(json, "summary", counterexample.summary);
  read(json, "step", counterexample.step);
  read(json, "expected", counterexample.expected);
  read(json, "observed", counterexample.observed);
  counterexample.case_json = json.contains("case") ? json.at("case").dump() : "null";
}

void decode(const Json& json, Symptom& symptom) {
  require(json, "kind", symptom.kind);
  read(json, "size", symptom.size);
}

void decode(const Json& json, LossPoint& point) {
  read(json, "accumulation_steps", point.accumulation_steps);
  read(json, "world_size", point.world_size);
  read(json, "expected", point.expected);
  read(json, "observed", point.observed);
  read(json, "holds", point.holds);
}

void decode(const Json& json, Benchmark& row) {
  require(json, "name", row.name);
  read(json, "contender", row.contender);
  read(json, "role", row.role);
  read(json, "device", row.device);
  read(json, "threads", row.threads);
  read(json, "correct", row.correct);
  read(json, "message", row.message);
  read(json, "seconds", row.seconds);
  read(json, "noise", row.noise);
  read(json, "bytes_per_second", row.bytes_per_second);
  read(json, "peak_bytes", row.peak_bytes);
  read(json, "error", row.error);
  read(json, "ratio_to_best_peer", row.ratio_to_best_peer);
  read(json, "ratio_to_limit", row.ratio_to_limit);
}

void decode(const Json& json, Result& result) {
  require(json, "subject", result.subject);
  require(json, "property", result.property);
  require(json, "verdict", result.verdict);
  read(json, "variant", result.variant);
  read(json, "model", result.model);
  read(json, "reduction", result.reduction);
  read(json, "cases", result.cases);
  read(json, "discarded", result.discarded);
  read(json, "error", result.error);
  read(json, "tolerance", result.tolerance);
  read(json, "message", result.message);
  read(json, "details", result.details);
  read(json, "counterexample", result.counterexample);
  read(json, "repro", result.repro);
  read(json, "diagnosis", result.diagnosis);
  read(json, "symptom", result.symptom);
  read(json, "script", result.script);
  read(json, "known", result.known);
  read(json, "losses", result.losses);
}

void decode(const Json& json, SubjectInfo& subject) {
  require(json, "name", subject.name);
  read(json, "versions", subject.versions);
  read(json, "notes", subject.notes);
  read(json, "log", subject.log);
}

void decode(const Json& json, Invocation& invocation) {
  read(json, "python", invocation.python);
  read(json, "device", invocation.device);
  read(json, "options", invocation.options);
  read(json, "real_weights", invocation.real_weights);
  read(json, "timeout", invocation.timeout);
  read(json, "folder", invocation.folder);
  read(json, "options_file", invocation.options_file);
}

// Copying and printing a JSON value recurse, so the depth is limited before there is one.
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

// Takes each result out of the document as soon as it is parsed, which spares building a tree of all of them.
struct ResultTaker {
  std::vector<Result> results;
  std::optional<Misfit> misfit;  // the first, which must wait until the document is known to be a report
  bool is_within = false;

  bool keeps(int depth, Json::parse_event_t event, const Json& json) {
    using Event = Json::parse_event_t;
    if (depth == 1 && event == Event::key) is_within = json == "results";
    if (depth == 1 && event == Event::object_start) is_within = false;
    if (!is_within || depth != 2 || event == Event::object_start || event == Event::array_start) return true;
    try {
      if (!misfit) decode(json, results.emplace_back());
    } catch (const Misfit& found) {
      misfit.emplace(fmt::format(".results[{}]{}", results.size() - 1, found.place), found.problem);
    }
    return false;
  }
};

Json parse_json(std::string_view text, const std::string& name, const Json::parser_callback_t& keeps = nullptr) {
  limit_depth(text, name);
  try {
    return Json::parse(text, keeps);
  } catch (const Json::exception& error) {
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    throw InputError(fmt::format("{}: not JSON, or cut short: {}", name,
                                 cause.substr(0, std::min<size_t>(200, cause.find("; last read")))));
  }
}

void require_schema(const Json& json, const std::string& name) {
  const std::string schema =
      json.is_object() && json.contains("schema") && json.at("schema").is_string() ? json.at("schema") : "";
  if (schema == "isoloss.report/1") return;
  if (schema.starts_with("isoloss.report/"))
    throw InputError(
        fmt::format("{}: .schema: this release reads isoloss.report/1, not {:.40}; upgrade isoloss", name, schema));
  throw InputError(fmt::format("{}: .schema: not an isoloss report; give a file that --json wrote", name));
}

}  // namespace

Report parse_report(std::string_view text, const std::string& name) {
  ResultTaker taker;
  const Json json = parse_json(
      text, name, [&](int depth, Json::parse_event_t event, Json& part) { return taker.keeps(depth, event, part); });
  require_schema(json, name);
  Report report;
  try {
    read(json, "seed", report.seed);
    read(json, "environment", report.environment);
    read(json, "invocation", report.invocation);
    read(json, "subjects", report.subjects);
    if (taker.misfit) throw Misfit(*taker.misfit);
    require(json, "results", report.results);  // What is left of it, which must be an array.
    report.results = std::move(taker.results);
    read(json, "partial", report.partial);
    read(json, "partial_reason", report.partial_reason);
    read(json, "command", report.command);
    read(json, "stale_known_failures", report.stale_known_failures);
    read(json, "benchmarks", report.benchmarks);
  } catch (const Misfit& misfit) {
    throw InputError(fmt::format("{}: {} {}", name, misfit.place, misfit.problem));
  }
  return report;
}

std::vector<Benchmark> parse_benchmarks(std::string_view text, const std::string& name) try {
  std::vector<Benchmark> rows;
  require(parse_json(text, name), "benchmarks", rows);
  return rows;
} catch (const Misfit& misfit) {
  throw InputError(fmt::format("{}: {} {}", name, misfit.place, misfit.problem));
}

Report read_report(const std::filesystem::path& path) {
  return parse_report(read_text(path, kMostMebibytes), path.string());
}

}  // namespace isoloss::reports
