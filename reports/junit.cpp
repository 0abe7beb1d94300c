#include "isoloss/reports/formats.h"

#include <fmt/format.h>

#include <map>
#include <pugixml.hpp>
#include <sstream>
#include <vector>

#include "isoloss/reports/causes.h"
#include "isoloss/reports/terminal.h"
#include "isoloss/reports/words.h"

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

void count(pugi::xml_node node, const char* name, const std::string& path) {
  node.append_attribute(name) = static_cast<unsigned>(node.select_nodes((".//" + path).c_str()).size());
}

void add_totals(pugi::xml_node node) {
  count(node, "tests", "testcase");
  count(node, "failures", "failure");
  count(node, "errors", "error");
}

void add_suite(pugi::xml_node root, const std::string& title, const std::vector<TestCase>& cases) {
  if (cases.empty()) return;
  pugi::xml_node suite = root.append_child("testsuite");
  suite.append_attribute("name") = plain_text(title).c_str();
  std::map<std::string, size_t> uses;  // of each name: viewers keep only one of the tests that share theirs
  for (const TestCase& each : cases) {
    const size_t use = ++uses[each.name];
    pugi::xml_node test = suite.append_child("testcase");
    test.append_attribute("classname") = plain_text(title).c_str();
    test.append_attribute("name") = plain_text(use == 1 ? each.name : fmt::format("{} ({})", each.name, use)).c_str();
    if (each.outcome.empty()) continue;
    pugi::xml_node outcome = test.append_child(each.outcome.c_str());
    outcome.append_attribute("message") = plain_text(each.message).c_str();
    outcome.text() = plain_text(each.text).c_str();
  }
  add_totals(suite);
  count(suite, "skipped", "skipped");  // The schema allows this on a suite, but not on the root.
}

}  // namespace

std::string to_junit(const Report& report) {
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("testsuites");
  root.append_attribute("name") = "isoloss";
  for (const Group& group : group_by(all_of(report.results), title_of)) {
    std::vector<TestCase> cases;
    for (const Result* result : group) cases.push_back(test_case(*result));
    add_suite(root, title_of(*group.front()), cases);
  }
  std::vector<TestCase> own;
  for (const Benchmark& row : report.benchmarks) {
    if (row.role == "ours") own.push_back({row.name + " " + row.contender, row.correct ? "" : "failure", row.message});
  }
  for (const std::string& entry : report.stale_known_failures) own.push_back({"stale: " + entry, "failure", entry});
  if (report.partial) own.push_back({"the run is complete", "error", report.partial_reason});
  add_suite(root, "isoloss", own);
  add_totals(root);
  std::ostringstream text;
  document.save(text, " ");
  return text.str();
}

}  // namespace isoloss::reports
