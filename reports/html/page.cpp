// The values for page.mustache. The template escapes every one of them.
#include "isoloss/reports/formats.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <mustache.hpp>
#include <set>

#include "isoloss/reports/causes.h"
#include "isoloss/reports/html/plots.h"
#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

namespace mustache = kainjow::mustache;
using Json = nlohmann::json;
using CauseNumbers = std::map<const Result*, size_t>;

constexpr const char* kTemplate =
#include "page.inc"
    ;

mustache::data as_data(const Json& json) {
  if (json.is_null() || json.is_boolean()) return {json == true};
  if (json.is_primitive())
    return json.is_string() ? plain_text(json.get<std::string>()) : fmt::format("{:.6g}", json.get<double>());
  mustache::data data(json.is_array() ? mustache::data::type::list : mustache::data::type::object);
  for (const auto& [key, item] : json.items())
    json.is_array() ? data.push_back(as_data(item)) : data.set(key, as_data(item));
  return data;
}

void add_row(Json& rows, const std::string& label, const std::string& text) {
  if (!text.empty()) rows.push_back({{"label", label}, {"text", text}});
}

const char* class_of(const Result& result) { return result.known ? "known" : name_of(result.verdict); }

Json cause_card(const Group& group, size_t number) {
  const Result& first = *group.front();
  const std::vector<std::string> faults = faults_of(first);
  Json card{{"number", number},
            {"class", class_of(first)},
            {"heading", faults.empty() ? first.property : listed(faults)},
            {"subject", title_of(first) + (faults.empty() ? "" : ", " + first.property)}};
  add_row(card["rows"], "Case", first.counterexample ? first.counterexample->summary : "");
  add_row(card["rows"], "Seen", what_happened(group));
  const Diagnosis diagnosis = first.diagnosis.value_or(Diagnosis{});
  add_row(card["rows"], "Measured", diagnosis.measurement);
  for (const Cause& cause : diagnosis.causes) {
    add_row(card["rows"], "Cause", cause.explanation);
    add_row(card["rows"], "Fix", cause.fix);
  }
  if (first.repro) card["repro"] = "python " + shell_word(*first.repro);
  std::string others;
  for (const Result* other : group) others += title_of(*other) + "  " + other->property + "\n";
  add_row(card["folds"], "Details", first.details);
  add_row(card["folds"], "The script", first.script);
  if (group.size() > 1) add_row(card["folds"], counted(group.size(), "result") + " with this cause", others);
  return card;
}

Json cell(const Result* result, const CauseNumbers& causes) {
  if (result == nullptr) return {{"class", ""}};
  return {{"class", class_of(*result)},
          {"remark", result->message.empty() ? counted(result->cases, "case") : result->message},
          {"word", result->verdict == Verdict::kUnsupported ? "n/a" : class_of(*result)},
          {"cause", causes.contains(result) ? Json(causes.at(result)) : Json()}};
}

// Whichever there are more of, properties or subjects, run down the page.
Json suite_table(const Group& results, const CauseNumbers& causes) {
  using Key = std::function<std::string(const Result&)>;
  Key down = [](const Result& result) { return result.property.substr(result.property.find('/') + 1); };
  Key across = title_of;
  if (group_by(results, across).size() > std::max<size_t>(30, group_by(results, down).size())) std::swap(down, across);
  Json table{{"name", suite_of(*results.front())},
             {"totals", totals(results)},
             {"is_open", std::ranges::any_of(results, [&](const Result* result) { return causes.contains(result); })}};
  for (const Group& column : group_by(results, across)) table["columns"].push_back(across(*column.front()));
  for (const Group& members : group_by(results, down)) {
    std::map<std::string, const Result*> by_column;
    for (const Result* result : members) by_column[across(*result)] = result;
    Json& row = table["rows"].emplace_back(Json{{"name", down(*members.front())}});
    for (const Json& column : table["columns"]) row["cells"].push_back(cell(by_column[column], causes));
  }
  return table;
}

Json workload_bars(std::vector<Benchmark> rows, const Benchmark& first) {
  std::erase_if(rows, [&](const Benchmark& row) { return row.name != first.name; });
  const double longest = std::ranges::max(rows, {}, &Benchmark::seconds).seconds.value_or(1);
  Json workload{{"name", first.name}, {"place", first.device + ", " + counted(first.threads, "thread")}};
  for (const Benchmark& row : rows) {
    Json& bar =
        workload["bars"].emplace_back(Json{{"contender", row.contender}, {"role", row.role}, {"text", row.message}});
    if (!row.seconds) continue;
    bar["width"] = std::clamp(100 * *row.seconds / longest, 0.0, 100.0);
    if (row.role == "limit") workload["limit"] = bar["width"];
    const bool has_ratio = row.ratio_to_limit && row.role != "limit";
    bar["text"] = fmt::format("{:.4g} ms", 1000 * *row.seconds) +
                  (has_ratio ? fmt::format(", {:.3g} copies", *row.ratio_to_limit) : "");
  }
  return workload;
}

Json facts_of(const Report& report) {
  Json rows;
  add_row(rows, "command", shell_command(report.command));
  add_row(rows, "seed", std::to_string(report.seed));
  for (const auto& [name, value] : report.environment) add_row(rows, name, value);
  for (const SubjectInfo& subject : report.subjects) {
    add_row(rows, subject.name, versions_text(subject));
    for (const std::string& note : subject.notes) add_row(rows, "", note);
  }
  return rows;
}

}  // namespace

std::string to_html(const Report& report) {
  Json page{{"headline", headline(report)},
            {"class", std::array{"pass", "fail", "error", "error"}.at(exit_status(report))},
            {"totals", totals(all_of(report.results))},
            {"plots", plots_of(report)},
            {"facts", facts_of(report)}};
  if (report.partial) page["notices"].push_back("Partial: " + report.partial_reason);
  for (const std::string& entry : report.stale_known_failures)
    page["notices"].push_back("Stale known failure: " + entry);
  CauseNumbers causes;
  for (const Group& group : group_by_cause(report)) {
    const size_t number = page["causes"].size() + 1;
    page["causes"].push_back(cause_card(group, number));
    for (const Result* result : group) causes[result] = number;
  }
  for (const Group& suite : group_by(all_of(report.results), suite_of))
    page["suites"].push_back(suite_table(suite, causes));
  std::set<std::string> workloads;
  for (const Benchmark& row : report.benchmarks) {
    if (workloads.insert(row.name).second) page["workloads"].push_back(workload_bars(report.benchmarks, row));
  }
  for (const std::string part : {"causes", "plots", "suites", "workloads"}) page["has_" + part] = !page[part].empty();
  return mustache::mustache(kTemplate).render(as_data(page));
}

}  // namespace isoloss::reports
