#include "isoloss/conformance/commands/commands.h"

#include <fmt/format.h>

#include "isoloss/conformance/commands/subjects.h"
#include "isoloss/conformance/diagnosis/catalogue.h"
#include "isoloss/conformance/suites/kernel.h"
#include "isoloss/conformance/suites/suites.h"
#include "isoloss/conformance/vary/comparison.h"
#include "isoloss/reports/words.h"

namespace isoloss::commands {

void run_list(const Arguments& arguments) {
  const bool verbose = arguments.verbose;
  std::string text = "Subjects\n";
  for (const conformance::CatalogueEntry& entry : catalogue(arguments)) {
    std::vector<std::string> versions;
    for (const auto& [package, version] : entry.versions) versions.push_back(fmt::format("{} {}", package, version));
    const bool found = entry.problem.empty();
    text += fmt::format("  {:<22} {:<8} {} ({})\n", entry.name, found ? "found" : "missing", entry.summary,
                        found ? reports::listed(versions) : entry.problem);
  }
  text += fmt::format("  {:<31} your own training loop\n\nSuites\n", "FILE.py:FUNCTION");
  for (const conformance::Suite& suite : conformance::all_suites()) {
    text += fmt::format("  {:<22} {}\n", suite.name, suite.summary);
    if (!verbose) continue;
    for (const conformance::Property& property : suite.properties) {
      text += fmt::format("    {:<36} {}\n", property.name, property.claim);
    }
  }
  text += fmt::format("  {:<22} {}\n", conformance::kKernelSuite, conformance::kKernelSummary);
  for (const conformance::LossProperty& property : conformance::kernel_properties()) {
    if (verbose) text += fmt::format("    {:<36} {}\n", property.name, property.claim);
  }
  text += fmt::format("  {:<22} {}\n", conformance::kWatchSuite, conformance::kWatchSummary);
  for (const conformance::WatchProperty& property : conformance::watch_properties()) {
    if (verbose) text += fmt::format("    {:<36} {}\n", property.name, property.claim);
  }
  text += fmt::format("  {:<22} {}\n", conformance::kVarySuite, conformance::kVarySummary);
  for (const conformance::VaryProperty& property : conformance::vary_properties()) {
    if (verbose) text += fmt::format("    {:<36} {}\n", property.name, property.claim);
  }
  text += "\nFaults\n";
  for (const conformance::Fault& fault : conformance::all_faults()) {
    text += fmt::format("  {:<22} {}\n", fault.id, fault.explanation);
    if (verbose) text += fmt::format("  {:<22} Fix: {}\n", "", fault.fix);
  }
  fmt::print("{}", reports::printable(text));
}

}  // namespace isoloss::commands
