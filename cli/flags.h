#pragma once

#include <CLI/CLI.hpp>

#include "isoloss/conformance/commands/arguments.h"
#include "isoloss/conformance/commands/commands.h"

// The flags of each command, bound to what they fill in.
namespace isoloss::cli {

using namespace commands;  // NOLINT(google-build-using-namespace): the flags only fill in their arguments.

void add_python_flag(CLI::App& app, Arguments& arguments);
void add_output_flags(CLI::App& app, Outputs& outputs);
void add_replay_flags(CLI::App& app, Arguments& arguments);
void add_check_loss_flags(CLI::App& app, Arguments& arguments);
void add_check_flags(CLI::App& app, Arguments& arguments);
void add_watch_flags(CLI::App& app, Arguments& arguments);
void add_vary_flags(CLI::App& app, Arguments& arguments);
void add_bench_flags(CLI::App& app, Arguments& arguments, BenchArguments& bench);

// Gives `check` or `watch` the settings of the nearest pyproject.toml that has any, where its command line is silent.
void apply_settings(CLI::App& check, Arguments& arguments);

}  // namespace isoloss::cli
