#pragma once

#include <string>
#include <vector>

#include "isoloss/conformance/runner.h"
#include "isoloss/reports/report.h"

namespace isoloss::cli {

// A counterexample from a report, and whose it is.
struct Replayed {
  std::string subject;
  std::string variant;
  std::string model;
  conformance::Counterexample counterexample;
};

struct CheckArguments {
  std::vector<std::string> subjects;
  conformance::Settings settings;
  std::vector<std::string> variants;  // all of them if empty
  std::string python;
  std::string device = "cpu";
  std::vector<std::string> options;
  std::string model;
  bool real_weights = false;
  bool trust_remote_code = false;
  std::string json;
  std::string out;  // empty for the default, which is written only when something is wrong
  bool verbose = false;
  std::vector<Replayed> replayed;  // in the place of drawn cases
};

reports::ExitStatus run_check(const CheckArguments& arguments);

}  // namespace isoloss::cli
