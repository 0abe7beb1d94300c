#include "check.h"

#include <fmt/format.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "isoloss/reports/files.h"
#include "isoloss/reports/json.h"
#include "isoloss/reports/terminal.h"
#include "subjects.h"
#include "usage_error.h"

namespace isoloss::cli {
namespace {

using reports::Result;

constexpr const char* kDefaultOut = "isoloss-out";

void validate(const CheckArguments& arguments) {
  std::vector<std::string> suites;
  std::ranges::transform(conformance::all_suites(), std::back_inserter(suites), &conformance::Suite::name);
  for (const std::string& suite : arguments.settings.suites) {
    if (std::ranges::count(suites, suite) == 0) {
      throw UsageError(fmt::format("unknown suite '{}'; give one of {}", suite, fmt::join(suites, ", ")));
    }
  }
  for (const std::string& pattern : arguments.settings.properties) {
    if (conformance::selected_properties({arguments.settings.suites, {pattern}}).empty()) {
      throw UsageError(
          fmt::format("--property: nothing matches '{}'; `isoloss list --verbose` has the names", pattern));
    }
  }
  if (const auto why = arguments.json.empty() ? std::nullopt : reports::why_unwritable(arguments.json)) {
    throw UsageError(fmt::format("--json: cannot write '{}': {}; give another path", arguments.json, *why));
  }
  if (const auto why = arguments.out.empty() ? std::nullopt : reports::why_unwritable_folder(arguments.out)) {
    throw UsageError(fmt::format("--out: cannot write into '{}': {}; give another folder", arguments.out, *why));
  }
}

std::map<std::string, std::string> environment() {
  utsname system{};
  ::uname(&system);
  return {{"isoloss", ISOLOSS_VERSION},
          {"system", fmt::format("{} {} {}", system.sysname, system.release, system.machine)},
          {"cores", std::to_string(std::thread::hardware_concurrency())}};
}

// One run of `isoloss check`.
class Check {
 public:
  explicit Check(const CheckArguments& arguments)
      : arguments_(arguments),
        style_{reports::is_interactive(STDOUT_FILENO) && std::getenv("NO_COLOR") == nullptr, arguments.verbose},
        report_{.seed = arguments.settings.seed, .environment = environment()} {}

  reports::ExitStatus run() {
    std::vector<NamedSubject> subjects = find_subjects(arguments_, progress_);
    for (NamedSubject& subject : subjects) check_subject(subject);
    if (std::ranges::any_of(subjects, [](const NamedSubject& subject) { return subject.loaded.has_value(); })) {
      print(reports::closing_text(report_, style_));
    }
    if (!arguments_.json.empty()) reports::write_file(arguments_.json, reports::to_json(report_));
    return reports::exit_status(report_);
  }

 private:
  void print(const std::string& text) {
    progress_.clear();
    fmt::print("{}", text);
    std::fflush(stdout);
  }

  void check_subject(NamedSubject& subject) {
    load(subject, progress_);
    reports::SubjectInfo info{.name = subject.name};
    std::vector<Result> results;
    if (subject.loaded) {
      info.versions = subject.loaded->versions;
      info.notes = subject.loaded->notes;
      print(reports::subject_text(info, style_));
      for (const auto& variant : subject.loaded->variants) {
        std::ranges::move(check_variant(subject.name, *variant), std::back_inserter(results));
      }
    } else if (subject.error) {
      for (const conformance::Property* property : conformance::selected_properties(arguments_.settings)) {
        results.push_back(
            {.property = property->name, .message = subject.error->what(), .details = subject.error->details});
      }
    }
    subject.worker->stop();

    for (Result& result : results) result.subject = subject.name;
    const bool went_wrong = reports::exit_status({.results = results}) != reports::kNothingUnexpected;
    if (!subject.worker->log().empty() && (went_wrong || !arguments_.out.empty())) {
      info.log = save(reports::file_stem(subject.name) + ".log", subject.worker->log());
    }
    report_.subjects.push_back(info);
    std::ranges::move(results, std::back_inserter(report_.results));
  }

  std::vector<Result> check_variant(const std::string& name, conformance::Subject& variant) {
    const std::string& label = variant.declaration().variant;
    const std::string title = label.empty() ? name : fmt::format("{} [{}]", name, label);
    std::vector<Result> results = conformance::check(
        variant, oracle_, arguments_.settings, [&](const std::string& suite, const std::string& detail) {
          progress_.show(fmt::format("checking {}: {}", title, suite), detail);
        });
    print(reports::verdicts_text(results, style_));
    return results;
  }

  // A side file that cannot be written must not cost the verdicts.
  std::optional<std::string> save(const std::string& name, const std::string& text) {
    const std::filesystem::path folder = arguments_.out.empty() ? kDefaultOut : arguments_.out;
    try {
      std::filesystem::create_directories(folder);
      reports::write_file(folder / name, text);
      return folder / name;
    } catch (const std::system_error& error) {
      progress_.clear();
      fmt::print(stderr, "isoloss: {}; give --out another folder\n", error.what());
      return std::nullopt;
    }
  }

  const CheckArguments& arguments_;
  reports::TextStyle style_;
  reports::Report report_;
  reports::Progress progress_;
  conformance::ReferenceOracle oracle_;
};

}  // namespace

reports::ExitStatus run_check(const CheckArguments& arguments) {
  validate(arguments);
  return Check(arguments).run();
}

}  // namespace isoloss::cli
