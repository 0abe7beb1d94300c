#include "isoloss/reports/json.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace isoloss::reports {
namespace {

using Json = nlohmann::ordered_json;

// JSON has no spelling for these numbers.
Json number(std::optional<double> value) {
  if (!value) return nullptr;
  if (std::isnan(*value)) return "nan";
  if (std::isinf(*value)) return *value > 0 ? "inf" : "-inf";
  return *value;
}

Json text(const std::optional<std::string>& value) { return value && !value->empty() ? Json(*value) : Json(nullptr); }

Json encode(const Counterexample& counterexample) {
  return {{"summary", counterexample.summary},
          {"step", counterexample.step},
          {"expected", number(counterexample.expected)},
          {"observed", number(counterexample.observed)},
          {"case", Json::parse(counterexample.case_json)}};
}

Json numbers(const std::vector<double>& values) {
  Json array = Json::array();
  for (const double value : values) array.push_back(number(value));
  return array;
}

Json encode(const Divisors& divisors) {
  return {{"of", divisors.of},
          {"observed", numbers(divisors.observed)},
          {"expected", numbers(divisors.expected)},
          {"residual", number(divisors.residual)},
          {"fits", divisors.fits}};
}

Json encode(const Diagnosis& diagnosis, const std::string& what_happened) {
  std::string message = what_happened + (diagnosis.measurement.empty() ? "." : ". " + diagnosis.measurement);
  Json causes = Json::array();
  for (const Cause& cause : diagnosis.causes) {
    causes.push_back({{"id", cause.id}, {"explanation", cause.explanation}, {"fix", cause.fix}});
    message += " " + cause.explanation + " " + cause.fix;
  }
  return {{"fault", diagnosis.causes.empty() ? Json(nullptr) : Json(diagnosis.causes.front().id)},
          {"message", message},
          {"causes", causes},
          {"measurement", text(diagnosis.measurement)},
          {"divisors", diagnosis.divisors ? encode(*diagnosis.divisors) : Json(nullptr)}};
}

Json encode(const Symptom& symptom) { return {{"kind", symptom.kind}, {"size", number(symptom.size)}}; }

Json encode(const Invocation& invocation) {
  return {{"python", text(invocation.python)},
          {"device", invocation.device},
          {"options", invocation.options},
          {"real_weights", invocation.real_weights},
          {"timeout", invocation.timeout},
          {"folder", text(invocation.folder)},
          {"options_file", text(invocation.options_file)}};
}

Json encode(const LossPoint& point) {
  return {{"accumulation_steps", point.accumulation_steps},
          {"world_size", point.world_size},
          {"expected", number(point.expected)},
          {"observed", number(point.observed)},
          {"holds", point.holds}};
}

Json encode(const Benchmark& row) {
  return {{"name", row.name},
          {"contender", row.contender},
          {"role", row.role},
          {"device", row.device},
          {"threads", row.threads},
          {"correct", row.correct},
          {"message", text(row.message)},
          {"seconds", number(row.seconds)},
          {"noise", number(row.noise)},
          {"bytes_per_second", number(row.bytes_per_second)},
          {"peak_bytes", number(row.peak_bytes)},
          {"error", number(row.error)},
          {"ratio_to_best_peer", number(row.ratio_to_best_peer)},
          {"ratio_to_limit", number(row.ratio_to_limit)}};
}

Json encode(const Result& result) {
  Json losses = Json::array();
  for (const LossPoint& point : result.losses) losses.push_back(encode(point));
  return {{"subject", result.subject},
          {"variant", text(result.variant)},
          {"model", text(result.model)},
          {"property", result.property},
          {"verdict", name_of(result.verdict)},
          {"known", result.known},
          {"reduction", text(result.reduction)},
          {"cases", result.cases},
          {"discarded", result.discarded},
          {"error", number(result.error)},
          {"tolerance", number(result.tolerance)},
          {"message", text(result.message)},
          {"details", text(result.details)},
          {"counterexample", result.counterexample ? encode(*result.counterexample) : Json(nullptr)},
          {"repro", text(result.repro)},
          {"script", text(result.script)},
          {"diagnosis", result.diagnosis ? encode(*result.diagnosis, result.message) : Json(nullptr)},
          {"symptom", result.symptom ? encode(*result.symptom) : Json(nullptr)},
          {"losses", losses}};
}

Json encode(const SubjectInfo& subject) {
  return {{"name", subject.name}, {"versions", subject.versions}, {"notes", subject.notes}, {"log", text(subject.log)}};
}

template <typename T>
Json encode_each(const std::vector<T>& items) {
  Json array = Json::array();
  for (const T& item : items) array.push_back(encode(item));
  return array;
}

}  // namespace

std::string to_json(const Report& report) {
  const Json json{{"schema", "isoloss.report/1"},
                  {"seed", report.seed},
                  {"partial", report.partial},
                  {"partial_reason", text(report.partial_reason)},
                  {"command", report.command},
                  {"environment", report.environment},
                  {"invocation", encode(report.invocation)},
                  {"subjects", encode_each(report.subjects)},
                  {"results", encode_each(report.results)},
                  {"stale_known_failures", report.stale_known_failures},
                  {"benchmarks", encode_each(report.benchmarks)}};
  return json.dump(1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

}  // namespace isoloss::reports
