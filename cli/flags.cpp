#include "flags.h"

#include <fmt/format.h>

#include <charconv>
#include <map>
#include <set>

#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/paths.h"
#include "isoloss/conformance/commands/project_file.h"
#include "isoloss/reports/files.h"

namespace isoloss::cli {
namespace {

using conformance::Reduction;
using conformance::Seconds;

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

void add_repeated(CLI::App& app, const char* flag, const char* type, std::vector<std::string>& values,
                  const std::string& help) {
  app.add_option(flag, values, help + "; may be repeated")->type_name(type)->allow_extra_args(false);
}

void add_device(CLI::App& app, Arguments& arguments) {
  app.add_option("--device", arguments.device, "Run on the CPU, with Gloo, or on GPUs, with NCCL")
      ->check(CLI::IsMember({"cpu", "cuda"}));
}

void add_report_flags(CLI::App& app, Arguments& arguments, const std::string& side_files) {
  add_output_flags(app, arguments.outputs);
  app.add_option("--known-failures", arguments.known_failures, "Expect the failures that this file lists")
      ->type_name("FILE");
  app.add_flag("--update-known-failures", arguments.update_known_failures, "Make that file agree with this run");
  app.add_option("--out", arguments.out, "Folder for " + side_files)->type_name("DIR");
}

// Of every command that runs cases.
void add_run_flags(CLI::App& app, Arguments& arguments) {
  conformance::Settings& settings = arguments.settings;
  add_number<double>(
      app, "--timeout", 0.001, 1e6, [&](double limit) { settings.timeout = Seconds(limit); },
      fmt::format("Time limit for one case (default: {:g})", settings.timeout.count()))
      ->type_name("SECONDS");
  add_python_flag(app, arguments);
  add_report_flags(app, arguments, "repro scripts and worker logs (default: isoloss-out)");
  app.add_flag("-v,--verbose", arguments.verbose, "Print a line for each property");
}

// Of those that also draw them.
void add_drawing_flags(CLI::App& app, Arguments& arguments) {
  conformance::Settings& settings = arguments.settings;
  add_repeated(app, "--property", "PATTERN", settings.properties,
               "Judge only properties that match, such as 'world/*-loss'");
  add_number<uint64_t>(
      app, "--seed", 0, UINT64_MAX, [&](uint64_t seed) { settings.seed = seed; },
      fmt::format("Seed of the cases (default: {})", settings.seed));
  add_number<int>(
      app, "--cases", 1, 100'000'000, [&](int cases) { settings.cases = cases; },
      "Cases drawn for each property (default: 6, or fewer for a slow subject)");
  add_number<double>(
      app, "--shrink-time", 0, 1e6, [&](double limit) { settings.shrink_time = Seconds(limit); },
      fmt::format("Time for shrinking one failure (default: {:g})", settings.shrink_time.count()))
      ->type_name("SECONDS");
  add_device(app, arguments);
  app.add_flag("--dry-run", arguments.dry_run, "Print the selected properties, and run nothing");
  add_run_flags(app, arguments);
}

CLI::Option* option_for(CLI::App& check, const std::string& key) {
  static const std::map<std::string, std::string> kPlurals{{"subjects", "subject"},
                                                           {"suites", "--suite"},
                                                           {"properties", "--property"},
                                                           {"variants", "--variant"},
                                                           {"options", "--option"}};
  // A checkout must not be able to ask for these.
  if (key == "trust-remote-code" || key == "update-known-failures" || key == "dry-run" || key == "from" ||
      key == "help")
    return nullptr;
  return check.get_option_no_throw(kPlurals.contains(key) ? kPlurals.at(key) : "--" + key);
}

// Gives the names of the flags that it has set.
std::set<std::string> set_flags(CLI::App& check, const std::vector<Setting>& settings) {
  std::set<std::string> flags;
  for (const Setting& setting : settings) {
    CLI::Option* const option = option_for(check, setting.key);
    const auto refuse = [&](const std::string& problem) {
      throw reports::InputError(fmt::format("{}: [tool.isoloss{}] {:.300}", setting.place,
                                            check.get_name() == "check" ? "" : "." + check.get_name(), problem));
    };
    if (option == nullptr)
      refuse(fmt::format("has no setting '{:.60}'; it takes the flags of `isoloss {}`", setting.key, check.get_name()));
    if (option->count() > 0 || setting.values.empty()) continue;
    try {
      option->add_result(setting.values)->run_callback();
    } catch (const std::runtime_error& error) {
      refuse(error.what());
    }
    flags.insert(option->get_name());
  }
  return flags;
}

// The command of `watch` or `vary` is no flag. Gives whether it comes from the settings.
bool take_command(const CLI::App& app, std::vector<Setting>& settings, WatchArguments& watch) {
  if (app.get_name() == "check") return false;
  const auto command = std::ranges::find(settings, "command", &Setting::key);
  const bool is_taken = command != settings.end() && watch.command.empty() && watch.from.empty();
  if (is_taken) watch.command = command->values;
  std::erase_if(settings, [&](const Setting& each) {
    return each.key == "command" || (each.key == "steps" && !watch.from.empty());
  });
  return is_taken;
}

// A path starts where it was written: in the project's folder, or in the current one. The subjects run where they were
// named, so that the project's own are checked in the same way from each of its folders.
void settle_paths(const std::set<std::string>& from_settings, Arguments& arguments) {
  const std::filesystem::path project = arguments.settings_file.parent_path();
  const auto origin = [&](const char* flag) { return from_settings.contains(flag) ? project : ""; };
  arguments.folder = origin("subject");
  arguments.model = Move{origin("--model"), arguments.folder}.model(arguments.model);
  arguments.data = Move{origin("--data"), arguments.folder}.subject(arguments.data);
  for (std::string& option : arguments.options) option = Move{origin("--option"), arguments.folder}.option(option);

  Outputs& outputs = arguments.outputs;
  for (const auto& [flag, path] : {std::pair{"--json", &outputs.json},
                                   {"--junit", &outputs.junit},
                                   {"--html", &outputs.html},
                                   {"--markdown", &outputs.markdown},
                                   {"--known-failures", &arguments.known_failures},
                                   {"--out", &arguments.out}}) {
    if (!is_stdout(*path)) *path = Move{origin(flag), {}}.path(*path);
  }
  // Without a file of that name, it is a program on the PATH.
  if (arguments.python.find('/') != std::string::npos || file_named(arguments.python, origin("--python"))) {
    arguments.python = Move{origin("--python"), {}}.path(arguments.python);
  }
}

}  // namespace

void add_python_flag(CLI::App& app, Arguments& arguments) {
  app.add_option("--python", arguments.python, "Interpreter or environment folder that has the framework")
      ->type_name("PATH");
}

void add_output_flags(CLI::App& app, Outputs& outputs) {
  app.add_option("--json", outputs.json, "Write the report to this file")->type_name("FILE");
  app.add_option("--junit", outputs.junit, "Write it as JUnit XML")->type_name("FILE");
  app.add_option("--html", outputs.html, "Write it as one web page")->type_name("FILE");
  app.add_option("--markdown", outputs.markdown, "Write a summary in Markdown")->type_name("FILE");
}

void add_replay_flags(CLI::App& app, Arguments& arguments) {
  add_repeated(app, "--option", "KEY=VALUE", arguments.options, "Replace an option, such as one that held a secret");
  app.add_flag("--trust-remote-code", arguments.trust_remote_code, "Run the code in the model's repository");
  add_run_flags(app, arguments);
}

void add_check_loss_flags(CLI::App& app, Arguments& arguments) {
  app.add_option("function", arguments.losses,
                 "FILE.py:FUNCTION, torch, or one of our ops: cross_entropy (the default), cross_entropy_and_grad or "
                 "vocab_parallel_cross_entropy");
  add_drawing_flags(app, arguments);
}

void add_check_flags(CLI::App& app, Arguments& arguments) {
  conformance::Settings& settings = arguments.settings;
  app.add_option("subject", arguments.subjects, "A name from `isoloss list`, or FILE.py:FUNCTION (default: engine)");
  add_repeated(app, "--suite", "NAME", settings.suites, "Run only this suite");
  add_repeated(app, "--variant", "NAME", arguments.variants, "Run only this variant of the subject");
  add_repeated(app, "--option", "KEY=VALUE", arguments.options, "A setting of the subject, such as stage=2");
  add_number<int>(
      app, "--max-world", 1, 256, [&](int size) { settings.max_world = size; },
      "Largest world size (default: 4 processes, 8 threads, or torchrun's)");
  const auto set_reduction = [&](const std::string& name) {
    if (name != "token-mean" && name != "batch-mean") {
      throw UsageError(fmt::format("--reduction: give token-mean or batch-mean, not '{}'", name));
    }
    settings.reduction = name == "token-mean" ? Reduction::kTokenMean : Reduction::kBatchMean;
  };
  app.add_option_function<std::string>("--reduction", set_reduction,
                                       "Judge by this rule, whatever the subject declares")
      ->type_name("token-mean|batch-mean");
  app.add_option("--objective", arguments.objective, "Compare the subject with its own unsplit run, whatever its loss")
      ->check(CLI::IsMember({"own"}));
  app.add_option("--data", arguments.data, "Your own samples and collator; implies --objective own")
      ->type_name("FILE.py:FUNCTION");
  app.add_option("--model", arguments.model,
                 "Your own model: a Hugging Face class, hub id or folder, FILE.py:FUNCTION, or all")
      ->type_name("NAME");
  app.add_flag("--real-weights", arguments.real_weights,
               "Load the model whole, with its weights, and do not shrink it");
  app.add_flag("--trust-remote-code", arguments.trust_remote_code, "Run the code in the model's repository");
  add_drawing_flags(app, arguments);
}

void add_watch_flags(CLI::App& app, Arguments& arguments) {
  WatchArguments& watch = arguments.watch;
  app.footer("The command that starts the training follows --, as in `isoloss watch -- python train.py`.");
  add_number<int>(
      app, "--steps", 1, 1'000'000'000, [&](int steps) { watch.steps = steps; },
      "End the command after so many optimizer steps");
  app.add_option("--reduction", watch.reduction, "The rule that the loss is meant to follow")
      ->check(CLI::IsMember({"token-mean", "batch-mean", "sequence-mean", "sum", "constant"}));
  app.add_option("--from", watch.from, "Judge the traces that earlier runs or other nodes left in this folder")
      ->type_name("DIR");
  add_report_flags(app, arguments, "the traces, which are otherwise kept only if ranks are missing");
}

void add_vary_flags(CLI::App& app, Arguments& arguments) {
  WatchArguments& vary = arguments.watch;
  app.footer(
      "The command follows --, with the placeholders {batch}, {accum}, {world}, {total} and {out}, as in\n"
      "`isoloss vary -- python train.py --batch-size {batch} --accum {accum}`.");
  add_number<int>(app, "--total", 2, 256, [&](int total) { vary.total = total; }, "Samples in a step (default: 8)");
  add_number<int>(app, "--steps", 1, 20, [&](int steps) { vary.steps = steps; }, "Steps of each run (default: 2)");
  add_number<int>(
      app, "--max-world", 1, 256, [&](int size) { arguments.settings.max_world = size; },
      "Largest value of {world} (default: 2)");
  add_number<double>(
      app, "--timeout", 0.001, 1e6, [&](double limit) { vary.timeout = Seconds(limit); },
      "Time limit for one run (default: 1800, and 30 without any work)")
      ->type_name("SECONDS");
  add_report_flags(app, arguments, "the runs' output (default: isoloss-out)");
}

void add_bench_flags(CLI::App& app, Arguments& arguments, BenchArguments& bench) {
  app.add_option("--size", bench.size, "quick takes small shapes; full adds the head of a large model (default: usual)")
      ->check(CLI::IsMember({"quick", "usual", "full"}));
  app.add_option("--only", bench.only, "Measure only the workloads whose names hold this pattern")
      ->type_name("PATTERN");
  add_number<int>(
      app, "--threads", 1, 4096, [&](int threads) { bench.threads = threads; },
      "For all contenders (default: torch's)");
  add_device(app, arguments);
  add_output_flags(app, arguments.outputs);
}

void apply_settings(CLI::App& check, Arguments& arguments) {
  for (const std::filesystem::path& file : project_files()) {
    auto settings = read_settings(file, check.get_name() == "check" ? "" : check.get_name());
    if (!settings) continue;
    arguments.settings_file = file;
    const bool has_command = take_command(check, *settings, arguments.watch);
    std::set<std::string> flags = set_flags(check, *settings);
    if (has_command) flags.insert("subject");
    arguments.has_options_from_settings = flags.contains("--option");
    return settle_paths(flags, arguments);
  }
}

}  // namespace isoloss::cli
