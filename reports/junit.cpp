#include "isoloss/reports/junit.h"

#include <fmt/format.h>

#include <map>
#include <vector>

#include "isoloss/reports/causes.h"
#include "isoloss/reports/markup.h"
#include "isoloss/reports/terminal.h"

namespace isoloss::reports {
namespace {

struct TestCase {
  std::string name;
  std::string outcome;  // the element: empty, "failure", "error" or "skipped"
  std::string message;
  std::string text;
};

TestCase test_case(const Result& result) {
  if (result.verdict == Verdict::kPass) return {result.property};
  if (result.verdict == Verdict::kUnsupported) return {result.property, "skipped", result.message};
  if (result.known) return {result.property, "skipped", "known failure: " + result.message};
  const std::vector<std::string> faults = faults_of(result);
  return {result.property, is_finding(result.verdict) ? "failure" : "error",
          faults.empty() ? result.message : fmt::format("{}: {}", fmt::join(faults, ", "), result.message),
          cause_text({&result}, {})};
}

using Counts = std::map<std::string, size_t>;

// The schema allows `skipped` on a suite, but not on the root.
std::string attributes(Counts counts) {
  return fmt::format(R"(tests="{}" failures="{}" errors="{}")",
                     counts[""] + counts["failure"] + counts["error"] + counts["skipped"], counts["failure"],
                     counts["error"]);
}

std::string suite(const std::string& title, const std::vector<TestCase>& cases, Counts& totals) {
  if (cases.empty()) return "";
  Counts counts;
  Counts uses;  // of each name: viewers keep only one of the tests that share theirs
  std::string body;
  for (const TestCase& each : cases) {
    ++counts[each.outcome];
    ++totals[each.outcome];
    const size_t use = ++uses[each.name];
    body += fmt::format(R"(  <testcase classname="{}" name="{}">)", xml_text(title),
                        xml_text(use == 1 ? each.name : fmt::format("{} ({})", each.name, use)));
    if (!each.outcome.empty()) {
      body += fmt::format(R"(<{0} message="{1}">{2}</{0}>)", each.outcome, xml_text(each.message), xml_text(each.text));
    }
    body += "</testcase>\n";
  }
  return fmt::format(" <testsuite name=\"{}\" {} skipped=\"{}\">\n{} </testsuite>\n", xml_text(title),
                     attributes(counts), counts["skipped"], body);
}

}  // namespace

std::string to_junit(const Report& report) {
  Counts totals;
  std::string body;
  for (const Group& group : group_by(all_of(report.results), title_of)) {
    std::vector<TestCase> cases;
    for (const Result* result : group) cases.push_back(test_case(*result));
    body += suite(title_of(*group.front()), cases, totals);
  }
  std::vector<TestCase> own;
  for (const Benchmark& row : report.benchmarks) {
    if (row.role == "ours") own.push_back({row.name + " " + row.contender, row.correct ? "" : "failure", row.message});
  }
  for (const std::string& entry : report.stale_known_failures) own.push_back({"stale: " + entry, "failure", entry});
  if (report.partial) own.push_back({"the run is complete", "error", report.partial_reason});
  body += suite("isoloss", own, totals);
  return fmt::format("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"isoloss\" {}>\n{}</testsuites>\n",
                     attributes(totals), body);
}

}  // namespace isoloss::reports
