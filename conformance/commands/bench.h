#pragma once

#include <string>

#include "isoloss/conformance/commands/arguments.h"

namespace isoloss::commands {

struct BenchArguments {
  std::string size = "usual";
  std::string only = "*";  // a pattern of workloads
  int threads = 0;         // torch's own choice if 0
};

reports::ExitStatus run_bench(const Arguments& arguments, const BenchArguments& bench);

}  // namespace isoloss::commands
