#pragma once

#include <string>

namespace isoloss::cli {

// Prints the subjects, found or missing under `python`, the suites and the faults.
void run_list(const std::string& python, bool verbose);

}  // namespace isoloss::cli
