#include "isoloss/conformance/commands/run.h"

#include <fmt/format.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/paths.h"
#include "isoloss/conformance/commands/project_file.h"
#include "isoloss/conformance/subject/interruption.h"
#include "isoloss/reports/causes.h"
#include "isoloss/reports/files.h"
#include "isoloss/reports/options.h"
#include "isoloss/reports/report.h"
#include "isoloss/reports/words.h"

namespace isoloss::commands {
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

reports::Invocation invocation_of(const Arguments& arguments, const reports::Secrets& secrets) {
  reports::Invocation invocation{.python = arguments.python,
                                 .device = arguments.device,
                                 .real_weights = arguments.real_weights,
                                 .timeout = arguments.settings.timeout.count(),
                                 .folder = arguments.folder,
                                 .objective = arguments.objective,
                                 .data = arguments.data};
  for (const std::string& option : arguments.options) invocation.options.push_back(secrets.stored_option(option));
  if (arguments.has_options_from_settings) invocation.options_file = arguments.settings_file;
  return invocation;
}

ClaimedFiles files_of(const Arguments& arguments) {
  ClaimedFiles files;
  const auto add = [&](const std::string& name, const std::string& what) {
    if (const auto file = file_named(name, arguments.folder)) files.add_input(*file, what);
  };
  for (const auto* names : {&arguments.subjects, &arguments.losses}) {
    for (const std::string& name : *names) {
      if (name.find(':') != std::string::npos) add(name, "the file of " + name);
    }
  }
  add(arguments.model, "the model");
  add(arguments.data, "the file of --data");
  for (const Replayed& each : arguments.replayed) add(each.model, "the model");
  for (const auto& file : files_of_options(arguments)) files.add_input(file, "an input that an option names");
  for (const std::string& word : arguments.watch.command) {
    const std::string path = word.substr(word.find('=') + 1);
    if (std::error_code ignored; std::filesystem::is_regular_file(arguments.folder / path, ignored))
      add(path, "a file that the command names");
  }
  for (const auto& file : project_files()) files.add_input(file, "the project's settings");
  files.add_input(python_worker(arguments.python).front(), "the interpreter");
  if (!arguments.replayed_report.empty()) files.add_input(arguments.replayed_report, "the report to replay");
  if (arguments.update_known_failures) {
    files.add_output("--known-failures", arguments.known_failures, /*is_updated=*/true);
  } else if (!arguments.known_failures.empty()) {
    files.add_input(arguments.known_failures, "the file of --known-failures");
  }
  files.add_outputs(arguments.outputs);
  refuse_function_as_path("--out", arguments.out);
  if (const auto why = arguments.out.empty() ? std::nullopt : reports::why_unwritable_folder(arguments.out)) {
    throw UsageError(fmt::format("--out: cannot write into '{}': {}; give another folder", arguments.out, *why));
  }
  return files;
}

}  // namespace

reports::Secrets secrets_of(const Arguments& arguments) {
  constexpr size_t kMostSettingsBytes = size_t{1} << 20U;
  std::error_code ignored;
  std::vector<std::string> shown = arguments.subjects;
  shown.insert(shown.end(), arguments.losses.begin(), arguments.losses.end());
  shown.insert(shown.end(),
               {arguments.model, arguments.data, arguments.python, std::filesystem::current_path(ignored)});
  // Tracebacks are full of the interpreter's path.
  for (const char* name : {"ISOLOSS_PYTHON", "ISOLOSS_PACKAGE", "VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const char* path = std::getenv(name)) shown.emplace_back(path);
  }
  std::vector<std::string> options = reports::options_in_command(arguments.watch.command);
  options.insert(options.end(), arguments.options.begin(), arguments.options.end());
  reports::Secrets secrets(options, shown);
  for (const auto& file : files_of_options(arguments)) {
    if (file.extension() == ".py" || std::filesystem::file_size(file, ignored) > kMostSettingsBytes) continue;
    try {
      secrets.add_settings(reports::read_text(file, 1));
    } catch (const reports::InputError&) {  // NOLINT(bugprone-empty-catch): it is no text, or the subject will say so.
    }
  }
  return secrets;
}

Run::Run(const Arguments& arguments)
    : arguments(arguments),
      secrets(secrets_of(arguments)),
      style{reports::is_interactive(STDOUT_FILENO) && std::getenv("NO_COLOR") == nullptr, arguments.verbose,
            python_command(arguments.python)},
      report{.seed = arguments.settings.seed,
             .command = secrets.stored_command(arguments.command, arguments.watch.command),
             .environment = environment(),
             .invocation = invocation_of(arguments, secrets)},
      closing_text([this] { return reports::closing_text(report, style); }),
      files_(files_of(arguments)),
      known_failures_(arguments),
      side_files_(arguments.out, files_) {}

reports::ExitStatus Run::perform(const std::function<void()>& work) {
  conformance::catch_interruptions();
  try {
    work();
    conformance::throw_if_interrupted();
  } catch (const conformance::Interrupted& reason) {
    report.partial = true;
    report.partial_reason = reason.what();
  }
  std::string about_known_failures;
  try {
    about_known_failures = reports::printable(known_failures_.apply(report));
  } catch (...) {
    write_report();
    throw;
  }
  drop_repeated_scripts(report);
  print(closing_text() + about_known_failures);
  if (report.partial) print(fmt::format("The report is partial: {}.\n", reports::printable(report.partial_reason)));
  write_report();
  return reports::exit_status(report);
}

void Run::write_report() {
  const auto is_judged = [](const reports::Result& result) {
    return result.verdict == reports::Verdict::kPass || reports::is_finding(result.verdict);
  };
  const bool is_empty = report.partial && report.benchmarks.empty() && std::ranges::none_of(report.results, is_judged);
  const Outputs outputs = is_empty ? arguments.outputs.into_new_files() : arguments.outputs;
  if (outputs != arguments.outputs) print("Nothing was judged, so the files of the earlier report are kept.\n");
  outputs.write(report);
}

// A reader that has gone away, as `head` does, must not cost the report.
void Run::print(const std::string& text) {
  progress.clear();
  std::FILE* const stream = arguments.outputs.takes_stdout() ? stderr : stdout;
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

void Run::announce(const std::string& subject, reports::Result finding) {
  finding.subject = subject;
  const std::string causes = reports::listed(faults_of(finding));
  if (!announced_.insert(subject + "\n" + (causes.empty() ? symptom_of(finding).kind : causes)).second) return;
  secrets.hide(finding);
  progress.clear();
  const std::string line = fmt::format("found: {}  {}: {}{}\n", title_of(finding), finding.property,
                                       causes.empty() || finding.counterexample ? "" : causes + ", ",
                                       causes.empty() || !finding.counterexample ? finding.message : causes);
  std::fputs(reports::printable(line).c_str(), stderr);
}

void Run::add(reports::SubjectInfo subject, std::vector<reports::Result> results, std::string log) {
  progress.clear();
  for (reports::Result& result : results) {
    result.subject = subject.name;
    secrets.hide(result);
    if (reports::is_finding(result.verdict) && result.counterexample)
      side_files_.save_repro(result, subject, report.invocation);
  }
  const bool went_wrong = reports::exit_status({.results = results}) != reports::kNothingUnexpected;
  if (!log.empty() && (went_wrong || !arguments.out.empty())) {
    secrets.hide(log);
    subject.log = side_files_.save_log(subject.name, log);
  }
  report.subjects.push_back(std::move(subject));
  std::ranges::move(results, std::back_inserter(report.results));
}

}  // namespace isoloss::commands
