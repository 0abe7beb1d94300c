#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "isoloss/conformance/case/loss_case.h"
#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/run/runner.h"

namespace isoloss::commands {

// A counterexample from a report, and whose it is.
struct Replayed {
  std::string subject;
  std::string variant;
  std::string model;
  conformance::Counterexample counterexample;
};

struct ReplayedLoss {
  std::string subject;
  std::string property;
  conformance::LossCase c;
};

// Of `watch` and `vary`.
struct WatchArguments {
  std::vector<std::string> command;
  std::string from;
  int steps = 0;  // after which the command is ended; 0 for never
  std::string reduction;
  int total = 8;  // samples in a step
  std::optional<conformance::Seconds> timeout;
};

// What the commands that run something are asked to do.
struct Arguments {
  std::vector<std::string> command;     // as it was typed
  std::filesystem::path settings_file;  // the pyproject.toml with [tool.isoloss], if there is one
  // Where the subjects run, and where the paths in their names, in the options and in the model's name start. It is
  // empty for the current folder, where all other paths start.
  std::filesystem::path folder;
  std::vector<std::string> subjects;
  std::vector<std::string> losses;  // for the kernel suite
  conformance::Settings settings;
  std::vector<std::string> variants;  // all of them if empty
  std::string python;
  std::string device = "cpu";
  std::vector<std::string> options;
  bool has_options_from_settings = false;
  std::string objective;  // "own", or empty for the reference's
  std::string data;
  std::string model;
  bool real_weights = false;
  bool trust_remote_code = false;
  Outputs outputs;
  std::string known_failures;
  bool update_known_failures = false;
  std::string out;  // empty for the default, which is written only when something is wrong
  bool verbose = false;
  bool dry_run = false;
  WatchArguments watch;
  // In the place of drawn cases.
  std::string replayed_report;
  std::vector<Replayed> replayed;
  std::vector<ReplayedLoss> replayed_losses;

  // The engine is a subject like any other, so the program says where it comes from.
  std::function<conformance::LoadedSubject()> load_engine;

  // Of every architecture that transformers has.
  bool is_sweep() const { return model == "all"; }
};

}  // namespace isoloss::commands
