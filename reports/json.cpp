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

Json encode(const Invocation& invocation) {
  return {{"python", text(invocation.python)},
          {"device", invocation.device},
          {"options", invocation.options},
          {"real_weights", invocation.real_weights},
          {"timeout", invocation.timeout}};
}

Json encode(const Result& result) {
  return {{"subject", result.subject},
          {"variant", text(result.variant)},
          {"model", text(result.model)},
          {"property", result.property},
          {"verdict", name_of(result.verdict)},
          {"reduction", text(result.reduction)},
          {"cases", result.cases},
          {"discarded", result.discarded},
          {"error", number(result.error)},
          {"tolerance", number(result.tolerance)},
          {"message", text(result.message)},
          {"details", text(result.details)},
          {"counterexample", result.counterexample ? encode(*result.counterexample) : Json(nullptr)},
          {"repro", text(result.repro)},
          {"diagnosis", result.diagnosis ? encode(*result.diagnosis, result.message) : Json(nullptr)}};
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
                  {"environment", report.environment},
                  {"invocation", encode(report.invocation)},
                  {"subjects", encode_each(report.subjects)},
                  {"results", encode_each(report.results)},
                  {"benchmarks", Json::array()}};
  return json.dump(1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

}  // namespace isoloss::reports
