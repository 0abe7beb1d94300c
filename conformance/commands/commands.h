// The commands, as the command line calls them.
#pragma once

#include <string>

#include "isoloss/conformance/commands/arguments.h"
#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/reports/report.h"

namespace isoloss::commands {

// Runs the training suites on `arguments.subjects`, and then the kernel suite on `arguments.losses`.
reports::ExitStatus run_check(Arguments arguments);

// Runs a report's counterexamples again, as the report says they were run. `arguments` has the flags that were given.
reports::ExitStatus run_replay(const std::string& file, Arguments& arguments, bool has_timeout);

// The commands that only read reports.
reports::ExitStatus run_diff(const std::string& old_file, const std::string& new_file, const Outputs& outputs);

reports::ExitStatus run_render(const std::string& file, const Outputs& outputs, bool verbose);

struct BenchArguments {
  std::string size = "usual";
  std::string only = "*";  // a pattern of workloads
  int threads = 0;         // torch's own choice if 0
};

reports::ExitStatus run_bench(const Arguments& arguments, const BenchArguments& bench);

// Prints the subjects, found or missing under `python`, the suites and the faults.
void run_list(const Arguments& arguments);

// Runs `arguments.watch.command` under the probe and judges its traces, or judges those in `arguments.watch.from`.
reports::ExitStatus run_watch(const Arguments& arguments);

// Runs `arguments.watch.command` under several splits, and compares the runs.
reports::ExitStatus run_vary(Arguments arguments);

}  // namespace isoloss::commands
