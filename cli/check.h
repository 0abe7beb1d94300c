#pragma once

#include <string>
#include <vector>

#include "isoloss/conformance/runner.h"
#include "isoloss/reports/report.h"

namespace isoloss::cli {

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
};

reports::ExitStatus run_check(const CheckArguments& arguments);

}  // namespace isoloss::cli
