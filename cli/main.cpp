#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "flags.h"
#include "isoloss/conformance/commands/commands.h"
#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/run.h"
#include "isoloss/conformance/commands/subjects.h"
#include "isoloss/reports/files.h"
#include "isoloss/reports/options.h"
#include "isoloss/reports/words.h"
#include "isoloss/subjects/in_process_engine.h"

namespace isoloss::cli {
namespace {

// The launcher put torch's libraries first, for this program. Workers may have another torch.
void restore_library_path() {
  const char* const users = std::getenv("ISOLOSS_USER_LIBRARIES");
  if (users == nullptr) return;
  *users == '\0' ? ::unsetenv("LD_LIBRARY_PATH") : ::setenv("LD_LIBRARY_PATH", users, 1);
  ::unsetenv("ISOLOSS_USER_LIBRARIES");
}

// CLI11 takes the words last first. It would give `--flag=` the next word as its value, where an empty one is meant.
std::vector<std::string> for_parser(const std::vector<std::string>& words) {
  std::vector<std::string> parsed;
  for (const std::string& word : words) {
    const bool has_empty_value = word.starts_with("--") && word.find('=') == word.size() - 1;
    parsed.push_back(word.substr(0, word.size() - (has_empty_value ? 1 : 0)));
    if (has_empty_value) parsed.emplace_back();
  }
  std::ranges::reverse(parsed);
  return parsed;
}

int run(int argc, char** argv, Arguments& arguments) {
  CLI::App app("Checks that training code gives the same loss and update however the batch is split.", "isoloss");
  app.set_version_flag("--version", "isoloss " ISOLOSS_VERSION);
  app.require_subcommand(0, 1);
  arguments.command = {argv, argv + argc};
  arguments.command.front() = "isoloss";
  BenchArguments bench_arguments;
  std::string report;
  std::string new_report;

  CLI::App& watch = *app.add_subcommand("watch", "Judge your own training run, unchanged");
  add_watch_flags(watch, arguments);
  CLI::App& vary = *app.add_subcommand("vary", "Compare your own script with itself under other splits");
  add_vary_flags(vary, arguments);
  CLI::App& check = *app.add_subcommand("check", "Run the suites on frameworks or on your own loop");
  add_check_flags(check, arguments);
  CLI::App& check_loss = *app.add_subcommand("check-loss", "Run the kernel suite on a loss function");
  add_check_loss_flags(check_loss, arguments);
  CLI::App& replay = *app.add_subcommand("replay", "Run a report's counterexamples again");
  add_replay_flags(replay, arguments);
  CLI::App& diff = *app.add_subcommand("diff", "Show what regressed and what was fixed between two reports");
  diff.add_option("old", report, "The earlier report")->required()->type_name("OLD.json");
  diff.add_option("new", new_report, "The later report")->required()->type_name("NEW.json");
  diff.add_option("--json", arguments.outputs.json, "Write the changes as JSON")->type_name("FILE");
  diff.add_option("--markdown", arguments.outputs.markdown, "Write them as Markdown")->type_name("FILE");
  CLI::App& render = *app.add_subcommand("render", "Show a saved report, or write it in another format");
  add_output_flags(render, arguments.outputs);
  render.add_flag("-v,--verbose", arguments.verbose, "Print a line for each property");
  for (CLI::App* command : {&replay, &render}) {
    command->add_option("report", report, "A file that --json wrote")->required()->type_name("REPORT.json");
  }
  CLI::App& bench = *app.add_subcommand("bench", "Measure the kernels beside their peers");
  add_bench_flags(bench, arguments, bench_arguments);
  CLI::App& list = *app.add_subcommand("list", "List subjects, suites and faults");
  add_python_flag(list, arguments);
  list.add_flag("-v,--verbose", arguments.verbose, "List each suite's properties too");

  // What follows `--` is the user's command, whatever flags or subcommands it seems to hold.
  const auto dashes = argc > 1 && (arguments.command[1] == "watch" || arguments.command[1] == "vary")
                          ? std::ranges::find(arguments.command, "--")
                          : arguments.command.end();
  try {
    app.parse(for_parser({arguments.command.begin() + 1, dashes}));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    // Its message may quote any word, and the flag before an option may be the misspelt one.
    std::ranges::copy(reports::options_in_command(arguments.command), std::back_inserter(arguments.options));
    std::ranges::copy(arguments.command, std::back_inserter(arguments.options));
    const std::string command = app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name() + " ";
    throw UsageError(fmt::format("{}; see `isoloss {}--help`", error.what(), command));
  }

  if (diff) return run_diff(report, new_report, arguments.outputs);
  if (render) return run_render(report, arguments.outputs, arguments.verbose);
  if (list) return run_list(arguments), reports::kNothingUnexpected;
  // The rest have workers to end, whatever becomes of standard output.
  std::signal(SIGPIPE, SIG_IGN);
  if (bench) return run_bench(arguments, bench_arguments);
  if (watch || vary) {
    if (dashes != arguments.command.end()) arguments.watch.command.assign(dashes + 1, arguments.command.end());
    apply_settings(watch ? watch : vary, arguments);
    return watch ? run_watch(arguments) : run_vary(arguments);
  }
  if (replay) return run_replay(report, arguments, replay.count("--timeout") > 0);
  if (check_loss) {
    refuse_subjects_as_paths(arguments);
    if (arguments.losses.empty()) arguments.losses = {"cross_entropy"};
    return run_check(arguments);
  }
  if (!check) throw UsageError("give a command, such as `isoloss check`; see `isoloss --help`");
  refuse_subjects_as_paths(arguments);
  apply_settings(check, arguments);
  if (arguments.subjects.empty()) {
    arguments.subjects = {"engine"};
    // Without a subject this is a quick self-test, which need not wait for Python to import torch.
    if (arguments.variants.empty() && arguments.device == "cpu") arguments.variants = {"in-process"};
  }
  return run_check(arguments);
}

int complain(const std::exception& error, const Arguments& arguments, reports::ExitStatus status) {
  std::string message = error.what();
  secrets_of(arguments).hide(message);
  std::fprintf(stderr, "isoloss: %s\n", reports::printable(message).c_str());
  return status;
}

}  // namespace
}  // namespace isoloss::cli

int main(int argc, char** argv) {
  isoloss::commands::Arguments arguments{.load_engine = [] { return isoloss::subjects::load_in_process_engine(); }};
  try {
    isoloss::cli::restore_library_path();
    return isoloss::cli::run(argc, argv, arguments);
  } catch (const isoloss::commands::UsageError& error) {
    return isoloss::cli::complain(error, arguments, isoloss::reports::kWrongUsage);
  } catch (const isoloss::reports::InputError& error) {
    return isoloss::cli::complain(error, arguments, isoloss::reports::kWrongUsage);
  } catch (const std::exception& error) {
    return isoloss::cli::complain(error, arguments, isoloss::reports::kNotChecked);
  }
}
