#include "isoloss/reports/html/page.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "isoloss/reports/causes.h"
#include "isoloss/reports/html/charts.h"
#include "isoloss/reports/markup.h"
#include "isoloss/reports/terminal.h"
#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

// CMake makes a string of style.css.
constexpr const char* kStyle =
#include "style.inc"
    ;

using Anchors = std::map<const Result*, size_t>;

const char* class_of(const Result& result) { return result.known ? "known" : name_of(result.verdict); }

std::string folded(const std::string& summary, const std::string& text) {
  if (text.empty()) return "";
  return fmt::format("<details><summary>{}</summary><pre>{}</pre></details>", summary, xml_text(text));
}

std::string cause_card(const Group& group, size_t number) {
  const Result& first = *group.front();
  const std::vector<std::string> faults = faults_of(first);
  std::string rows;
  const auto add = [&](const char* label, const std::string& text, const char* tag = "span") {
    if (!text.empty()) rows += fmt::format("<dt>{0}</dt><dd><{1}>{2}</{1}></dd>", label, tag, xml_text(text));
  };
  add("Case", first.counterexample ? first.counterexample->summary : "");
  add("Seen", what_happened(group));
  if (first.diagnosis) {
    add("Measured", first.diagnosis->measurement);
    for (const Cause& cause : first.diagnosis->causes) add("Cause", cause.explanation), add("Fix", cause.fix);
  }
  add("Repro", first.repro ? "python " + shell_word(*first.repro) : "", "code");
  std::string others;
  for (const Result* other : group) others += title_of(*other) + "  " + other->property + "\n";
  return fmt::format(
      R"(<article id="cause-{0}" class="{1}"><h3><span class="tag {1}">{1}</span> {2}</h3><p class="soft">{3}</p>)"
      "<dl>{4}</dl>{5}{6}{7}</article>\n",
      number, class_of(first), xml_text(faults.empty() ? first.property : listed(faults)),
      xml_text(title_of(first) + (faults.empty() ? "" : ", " + first.property)), rows, folded("Details", first.details),
      folded("The script", first.script),
      group.size() > 1 ? folded(counted(group.size(), "result") + " with this cause", others) : "");
}

std::string cell(const Result* result, const Anchors& anchors) {
  if (result == nullptr) return "<td></td>";
  const std::string remark = result->verdict == Verdict::kPass ? counted(result->cases, "case") : result->message;
  const std::string word = result->verdict == Verdict::kUnsupported ? "n/a" : class_of(*result);
  const auto anchor = anchors.find(result);
  return fmt::format(
      R"(<td class="{}" title="{}">{}</td>)", class_of(*result), xml_text(remark),
      anchor == anchors.end() ? word : fmt::format(R"(<a href="#cause-{}">{}</a>)", anchor->second, word));
}

// Whichever there are more of, properties or subjects, run down the page.
std::string matrix(const Group& results, const Anchors& anchors) {
  using Key = std::function<std::string(const Result&)>;
  Key down = [](const Result& result) { return result.property.substr(result.property.find('/') + 1); };
  Key across = title_of;
  if (group_by(results, across).size() > std::max<size_t>(30, group_by(results, down).size())) std::swap(down, across);
  std::vector<std::string> columns;
  std::string table = "<tr><td></td>";
  for (const Group& column : group_by(results, across)) {
    table += fmt::format(R"(<th scope="col">{}</th>)", xml_text(columns.emplace_back(across(*column.front()))));
  }
  for (const Group& row : group_by(results, down)) {
    std::map<std::string, const Result*> cells;
    for (const Result* result : row) cells[across(*result)] = result;
    table += fmt::format("</tr>\n<tr><th scope=\"row\">{}</th>", xml_text(down(*row.front())));
    for (const std::string& column : columns) table += cell(cells[column], anchors);
  }
  return R"(<div class="wide"><table class="matrix">)" + table + "</tr></table></div>";
}

std::string suites(const Report& report, const Anchors& anchors) {
  std::string html;
  for (const Group& suite : group_by(all_of(report.results), suite_of)) {
    const bool is_open = std::ranges::any_of(suite, [&](const Result* result) { return anchors.contains(result); });
    html +=
        fmt::format("<details{}><summary><b>{}</b> <span class=\"soft\">{}</span></summary>{}</details>\n",
                    is_open ? " open" : "", xml_text(suite_of(*suite.front())), totals(suite), matrix(suite, anchors));
  }
  return html;
}

std::string circumstances(const Report& report) {
  std::string rows;
  const auto add = [&](const std::string& label, const std::string& text) {
    rows += fmt::format("<dt>{}</dt><dd>{}</dd>", xml_text(label), xml_text(text));
  };
  if (!report.command.empty()) add("command", shell_command(report.command));
  add("seed", std::to_string(report.seed));
  for (const auto& [name, value] : report.environment) add(name, value);
  for (const SubjectInfo& subject : report.subjects) {
    add(subject.name, versions_text(subject));
    for (const std::string& note : subject.notes) add("", note);
  }
  return "<dl>" + rows + "</dl>";
}

std::string section(const char* heading, const std::string& body) {
  return body.empty() ? "" : fmt::format("<section><h2>{}</h2>\n{}</section>\n", heading, body);
}

}  // namespace

std::string to_html(const Report& report) {
  std::string notices;
  if (report.partial) notices += "<p class=\"notice\">Partial: " + xml_text(report.partial_reason) + "</p>";
  for (const std::string& entry : report.stale_known_failures) {
    notices += "<p class=\"notice\">Stale known failure: " + xml_text(entry) + "</p>";
  }
  Anchors anchors;
  std::string causes;
  size_t number = 0;
  for (const Group& group : group_by_cause(report)) {
    causes += cause_card(group, ++number);
    for (const Result* result : group) anchors[result] = number;
  }
  return fmt::format(R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>isoloss: {0}</title><style>{1}</style></head>
<body><header><h1>isoloss <span class="tag {2}">{0}</span></h1><p class="soft">{3}</p>{4}</header>
<main>{5}{6}{7}{8}{9}</main></body></html>
)",
                     headline(report), kStyle, std::array{"pass", "fail", "error", "error"}.at(exit_status(report)),
                     totals(all_of(report.results)), notices, section("Causes", causes),
                     section("Reported against expected loss", loss_plots(report)),
                     section("Properties", suites(report, anchors)), section("Benchmarks", benchmark_bars(report)),
                     section("This run", circumstances(report)));
}

}  // namespace isoloss::reports
