#include "isoloss/reports/formats.h"

#include <fmt/format.h>

#include "isoloss/reports/causes.h"
#include "isoloss/reports/terminal.h"
#include "isoloss/reports/words.h"

namespace isoloss::reports {

std::string to_markdown(const Report& report) {
  std::string text = fmt::format("## isoloss: {}\n\n", headline(report));
  if (report.partial) text += "**Partial:** " + markdown_code(report.partial_reason) + "\n\n";
  for (const Group& group : group_by(all_of(report.results), title_of)) {
    text += fmt::format("- {}: {}\n", markdown_code(title_of(*group.front())), totals(group));
  }
  for (const std::string& entry : report.stale_known_failures) {
    text += "- Stale known failure: " + markdown_code(entry) + "\n";
  }
  for (const Group& group : group_by_cause(report)) {
    if (!group.front()->known) text += "\n" + markdown_block(cause_text(group, {}));
  }
  if (!report.benchmarks.empty()) text += "\n" + markdown_block(benchmarks_text(report.benchmarks));
  return text;
}

}  // namespace isoloss::reports
