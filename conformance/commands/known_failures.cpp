#include "isoloss/conformance/commands/known_failures.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/paths.h"
#include "isoloss/conformance/commands/subjects.h"
#include "isoloss/conformance/diagnosis/catalogue.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/conformance/vary/comparison.h"
#include "isoloss/reports/files.h"
#include "isoloss/reports/words.h"

namespace isoloss::commands {
namespace {

using reports::KnownFailure;
using reports::matches;

constexpr size_t kMostMebibytes = 8;

}  // namespace

KnownFailuresFile::KnownFailuresFile(const Arguments& arguments)
    : arguments_(arguments),
      folder_(arguments.settings_file.empty() ? arguments.folder : arguments.settings_file.parent_path()) {
  const std::string& file = arguments.known_failures;
  if (arguments.update_known_failures && (file.empty() || is_stdout(file))) {
    throw UsageError("--update-known-failures: name the file with --known-failures");
  }
  for (const auto* property : conformance::selected_properties({})) properties_.push_back(property->name);
  for (const auto* property : conformance::selected_loss_properties({})) properties_.push_back(property->name);
  for (const auto& property : conformance::watch_properties()) properties_.emplace_back(property.name);
  for (const auto& property : conformance::vary_properties()) properties_.emplace_back(property.name);
  if (file.empty() || (arguments.update_known_failures && !std::filesystem::exists(file))) return;
  text_ = reports::read_text(file, kMostMebibytes);
  entries_ = reports::parse_known_failures(text_, file);
  for (const KnownFailure& entry : entries_) {
    for (const std::string& id : entry.faults) {
      if (id == reports::kUnnamed || std::ranges::count(conformance::all_faults(), id, &conformance::Fault::id) > 0)
        continue;
      throw reports::InputError(
          fmt::format("{}: line {}: there is no fault '{:.60}'; `isoloss list` has the ids", file, entry.line, id));
    }
  }
}

bool KnownFailuresFile::is_a_subject(const std::string& pattern) const {
  std::error_code ignored;
  if (std::filesystem::is_regular_file(folder_ / pattern.substr(0, pattern.rfind(':')), ignored)) return true;
  return std::ranges::any_of(catalogue(arguments_), [&](const auto& entry) { return matches(pattern, entry.name); });
}

// A project's file names each subject from the project's folder, wherever the command is typed.
reports::Report KnownFailuresFile::as_named_in_file(const reports::Report& report) const {
  const Move move{arguments_.folder, folder_};
  reports::Report renamed{.partial = report.partial, .results = report.results};
  for (reports::Result& result : renamed.results) {
    const bool is_script = reports::is_of_a_command(result.property) && std::filesystem::exists(result.subject);
    result.subject = is_script ? Move{{}, folder_}.path(result.subject) : move.subject(result.subject);
    result.model = move.model(result.model);
  }
  return renamed;
}

// One file may serve several runs, each of a few subjects or suites. An entry for something that exists is left to the
// run that has all of it; one for something that does not is stale in every run.
bool KnownFailuresFile::is_left_out(const KnownFailure& entry, const reports::Report& report) const {
  std::vector<std::string> properties;
  std::ranges::copy_if(properties_, std::back_inserter(properties),
                       [&](const std::string& name) { return matches(entry.property, name); });
  if (properties.empty()) return false;
  if (!arguments_.replayed.empty() || !arguments_.replayed_losses.empty()) return true;

  const auto ran = [&](const std::string& pattern, std::string reports::Result::* field) {
    return std::ranges::any_of(report.results, [&](const reports::Result& result) {
      return matches(entry.subject, result.subject) && matches(pattern, result.*field);
    });
  };
  if (!ran(entry.subject, &reports::Result::subject)) {
    return entry.property.starts_with("kernel/") || reports::is_of_a_command(entry.property) ||
           is_a_subject(entry.subject);
  }
  // One script may be both watched and varied.
  if (reports::is_of_a_command(entry.property) && !ran(entry.property, &reports::Result::property)) return true;
  const bool is_loss = ran("kernel/*", &reports::Result::property);
  const bool is_watched = ran("watch/*", &reports::Result::property);
  const bool is_varied = ran("vary/*", &reports::Result::property);
  const auto is_skipped = [&](const std::string& name) {
    return name.starts_with("kernel/") == is_loss && name.starts_with("watch/") == is_watched &&
           name.starts_with("vary/") == is_varied && !ran(name, &reports::Result::property);
  };
  const bool has_variants = ran("?*", &reports::Result::variant);
  return std::ranges::any_of(properties, is_skipped) || !ran(entry.model, &reports::Result::model) ||
         (has_variants && !ran(entry.variant, &reports::Result::variant)) ||
         (entry.variant.find('*') != std::string::npos && !arguments_.variants.empty());
}

std::string KnownFailuresFile::apply(reports::Report& report) const {
  const std::string& file = arguments_.known_failures;
  if (file.empty()) return "";
  reports::Report renamed = as_named_in_file(report);
  const auto left_out = [&](const KnownFailure& entry) { return is_left_out(entry, renamed); };
  const std::vector<reports::StaleEntry> stale = reports::apply_known_failures(entries_, renamed, left_out);
  const size_t unknown = std::ranges::count_if(
      renamed.results, [](const reports::Result& result) { return is_finding(result.verdict) && !result.known; });

  const bool updates = arguments_.update_known_failures && !report.partial;
  if (updates) {
    const std::string text = reports::updated_known_failures(text_, stale, renamed);
    reports::write_file(file, text);
    reports::apply_known_failures(reports::parse_known_failures(text, file), renamed, [](const auto&) { return true; });
  }
  for (size_t i = 0; i < report.results.size(); ++i) report.results[i].known = renamed.results[i].known;
  if (updates) return fmt::format("Updated {}: {} added, {} removed.\n", file, unknown, stale.size());

  std::string text;
  for (const reports::StaleEntry& entry : stale) {
    text += "STALE " + report.stale_known_failures.emplace_back(file + ": " + entry.message) + "\n";
  }
  if ((stale.empty() && unknown == 0) || arguments_.update_known_failures) return text;
  return text + fmt::format("To make {} agree with this run:\n  {} --update-known-failures\n", file,
                            reports::shell_command(report.command));
}

}  // namespace isoloss::commands
