#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "check.h"
#include "isoloss/reports/input.h"
#include "isoloss/reports/words.h"
#include "list.h"
#include "replay.h"
#include "usage_error.h"

namespace isoloss::cli {
namespace {

using conformance::Reduction;

// CLI11's own conversions take "-1" for a huge unsigned number, "010" for 8, and "nan" for being within any range.
template <typename T>
CLI::Option* add_number(CLI::App& app, const std::string& flag, T low, T high, const std::function<void(T)>& store,
                        const std::string& help) {
  const auto parse = [=](const std::string& text) {
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || !(low <= value && value <= high)) {
      throw UsageError(fmt::format("{}: give a {}number from {} to {}, not '{}'", flag,
                                   std::is_integral_v<T> ? "whole " : "", low, high, text));
    }
    store(value);
  };
  return app.add_option_function<std::string>(flag, parse, help)->type_name("N");
}

void add_python(CLI::App& app, std::string& python) {
  app.add_option("--python", python, "Interpreter or environment folder that has the framework")->type_name("PATH");
}

// Those that `check` and `replay` share.
void add_run_options(CLI::App& app, CheckArguments& arguments) {
  conformance::Settings& settings = arguments.settings;
  add_number<double>(
      app, "--timeout", 0.001, 1e6, [&](double limit) { settings.timeout = conformance::Seconds(limit); },
      fmt::format("Time limit for one case (default: {:g})", settings.timeout.count()))
      ->type_name("SECONDS");
  app.add_flag("--trust-remote-code", arguments.trust_remote_code, "Run the code in the model's repository");
  add_python(app, arguments.python);
  app.add_option("--json", arguments.json, "Write the report to this file")->type_name("FILE");
  app.add_option("--out", arguments.out, "Folder for repro scripts and worker logs (default: isoloss-out)")
      ->type_name("DIR");
  app.add_flag("-v,--verbose", arguments.verbose, "Print a line for each property");
}

void add_check_options(CLI::App& check, CheckArguments& arguments) {
  conformance::Settings& settings = arguments.settings;
  check.add_option("subject", arguments.subjects, "A name from `isoloss list`, or FILE.py:FUNCTION (default: engine)");
  check.add_option("--suite", settings.suites, "Run only this suite; may be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);
  check
      .add_option("--property", settings.properties,
                  "Judge only properties that match, such as 'world/*-loss'; may be repeated")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  check.add_option("--variant", arguments.variants, "Run only this variant of the subject; may be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);
  add_number<uint64_t>(
      check, "--seed", 0, UINT64_MAX, [&](uint64_t seed) { settings.seed = seed; },
      fmt::format("Seed of the cases (default: {})", settings.seed));
  add_number<int>(
      check, "--cases", 1, 100'000'000, [&](int cases) { settings.cases = cases; },
      "Cases drawn for each property (default: 6, or fewer for a slow subject)");
  add_number<double>(
      check, "--shrink-time", 0, 1e6, [&](double limit) { settings.shrink_time = conformance::Seconds(limit); },
      fmt::format("Time for shrinking one failure (default: {:g})", settings.shrink_time.count()))
      ->type_name("SECONDS");
  add_number<int>(
      check, "--max-world", 1, 256, [&](int size) { settings.max_world = size; },
      "Largest world size (default: 4 processes, or 8 threads)");
  const auto set_reduction = [&](const std::string& name) {
    if (name != "token-mean" && name != "batch-mean") {
      throw UsageError(fmt::format("--reduction: give token-mean or batch-mean, not '{}'", name));
    }
    settings.reduction = name == "token-mean" ? Reduction::kTokenMean : Reduction::kBatchMean;
  };
  check
      .add_option_function<std::string>("--reduction", set_reduction,
                                        "Judge by this rule, whatever the subject declares")
      ->type_name("token-mean|batch-mean");
  check.add_option("--option", arguments.options, "A setting of the subject, such as stage=2; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  CLI::Option* model =
      check
          .add_option("--model", arguments.model,
                      "Your own model: a Hugging Face class, hub id or folder, FILE.py:FUNCTION, or all")
          ->type_name("NAME");
  check
      .add_flag("--real-weights", arguments.real_weights,
                "Load the model whole, with its weights, instead of shrinking it")
      ->needs(model);
  check.add_option("--device", arguments.device, "Where the ranks run: cpu over Gloo, or cuda over NCCL")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  add_run_options(check, arguments);
  check.get_option("--trust-remote-code")->needs(model);
}

int run(int argc, char** argv) {
  CLI::App app("Checks that training code gives the same loss and update however the batch is split.", "isoloss");
  app.set_version_flag("--version", "isoloss " ISOLOSS_VERSION);
  app.require_subcommand(0, 1);

  CheckArguments arguments;
  CLI::App& check = *app.add_subcommand("check", "Run the suites on frameworks or on your own loop");
  add_check_options(check, arguments);
  std::string report;
  CLI::App& replay = *app.add_subcommand("replay", "Run a report's counterexamples again");
  replay.add_option("report", report, "A file that --json wrote")->required()->type_name("REPORT.json");
  add_run_options(replay, arguments);
  CLI::App& list = *app.add_subcommand("list", "List subjects, suites and faults");
  add_python(list, arguments.python);
  list.add_flag("-v,--verbose", arguments.verbose, "List each suite's properties too");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const std::string command = app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name() + " ";
    throw UsageError(fmt::format("{}; see `isoloss {}--help`", error.what(), command));
  }

  if (check) {
    if (arguments.subjects.empty()) {
      arguments.subjects = {"engine"};
      // Without a subject this is a quick self-test, which need not wait for Python to import torch.
      if (arguments.variants.empty() && arguments.device == "cpu") arguments.variants = {"in-process"};
    }
    return run_check(arguments);
  }
  if (replay) return run_replay(report, arguments, replay.count("--timeout") > 0);
  if (!list) throw UsageError("give a command, such as `isoloss check`; see `isoloss --help`");
  run_list(arguments.python, arguments.verbose);
  return reports::kNothingUnexpected;
}

int complain(const std::exception& error, reports::ExitStatus status) {
  std::fprintf(stderr, "isoloss: %s\n", reports::printable(error.what()).c_str());
  return status;
}

}  // namespace
}  // namespace isoloss::cli

int main(int argc, char** argv) {
  try {
    return isoloss::cli::run(argc, argv);
  } catch (const isoloss::cli::UsageError& error) {
    return isoloss::cli::complain(error, isoloss::reports::kWrongUsage);
  } catch (const isoloss::reports::InputError& error) {
    return isoloss::cli::complain(error, isoloss::reports::kWrongUsage);
  } catch (const std::exception& error) {
    return isoloss::cli::complain(error, isoloss::reports::kNotChecked);
  }
}
