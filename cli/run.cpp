#include "run.h"

#include <fmt/format.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <thread>

#include "isoloss/conformance/interruption.h"
#include "isoloss/reports/causes.h"
#include "isoloss/reports/files.h"
#include "isoloss/reports/words.h"
#include "python.h"
#include "usage_error.h"

namespace isoloss::cli {
namespace {

std::string processor() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name") && line.find(": ") != std::string::npos) return line.substr(line.find(": ") + 2);
  }
  return "unknown";
}

std::map<std::string, std::string> environment() {
  utsname system{};
  ::uname(&system);
  return {{"isoloss", ISOLOSS_VERSION},
          {"system", fmt::format("{} {} {}", system.sysname, system.release, system.machine)},
          {"cpu", processor()},
          {"cores", std::to_string(std::thread::hardware_concurrency())}};
}

// Scripts are long, so the report holds just the one that it shows for each cause.
void drop_repeated_scripts(reports::Report& report) {
  for (const reports::Group& group : reports::group_by_cause(report)) {
    for (size_t i = 1; i < group.size(); ++i) report.results[group[i] - report.results.data()].script.clear();
  }
}

}  // namespace

Run::Run(const Arguments& arguments)
    : arguments(arguments),
      style{reports::is_interactive(STDOUT_FILENO) && std::getenv("NO_COLOR") == nullptr, arguments.verbose,
            python_command(arguments.python)},
      report{.seed = arguments.settings.seed,
             .command = arguments.command,
             .environment = environment(),
             .invocation = {arguments.python, arguments.device, arguments.options, arguments.real_weights,
                            arguments.settings.timeout.count()}},
      closing_text([this] { return reports::closing_text(report, style); }),
      secrets_(arguments.command),
      known_failures_(arguments),
      side_files_(arguments.out) {
  arguments.outputs.check();
  if (const auto why = arguments.out.empty() ? std::nullopt : reports::why_unwritable_folder(arguments.out)) {
    throw UsageError(fmt::format("--out: cannot write into '{}': {}; give another folder", arguments.out, *why));
  }
  secrets_.hide(report);
}

reports::ExitStatus Run::perform(const std::function<void()>& work) {
  conformance::catch_interruptions();
  try {
    work();
    conformance::throw_if_interrupted();
  } catch (const conformance::Interrupted& reason) {
    report.partial = true;
    report.partial_reason = reason.what();
  }
  secrets_.hide(report);
  std::string about_known_failures;
  try {
    about_known_failures = reports::printable(known_failures_.apply(report));
  } catch (...) {
    arguments.outputs.write(report);
    throw;
  }
  drop_repeated_scripts(report);
  print(closing_text() + about_known_failures);
  if (report.partial) print(fmt::format("The report is partial: {}.\n", reports::printable(report.partial_reason)));
  arguments.outputs.write(report);
  return reports::exit_status(report);
}

// A reader that has gone away, as `head` does, must not cost the report.
void Run::print(std::string text) {
  progress.clear();
  secrets_.hide(text);
  std::FILE* const stream = arguments.outputs.takes_stdout() ? stderr : stdout;
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

void Run::add(reports::SubjectInfo subject, std::vector<reports::Result> results, std::string log) {
  progress.clear();
  for (reports::Result& result : results) {
    result.subject = subject.name;
    secrets_.hide(result);
    if (reports::is_finding(result.verdict)) side_files_.save_repro(result, subject, report.invocation);
  }
  const bool went_wrong = reports::exit_status({.results = results}) != reports::kNothingUnexpected;
  secrets_.hide(log);
  if (!log.empty() && (went_wrong || !arguments.out.empty())) subject.log = side_files_.save_log(subject.name, log);
  report.subjects.push_back(std::move(subject));
  std::ranges::move(results, std::back_inserter(report.results));
}

}  // namespace isoloss::cli
