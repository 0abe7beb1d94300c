#pragma once

#include <string>

namespace isoloss::cli {

// Prints the subjects, found or missing under `python`, and the suites, with their properties if `verbose`.
void run_list(const std::string& python, bool verbose);

}  // namespace isoloss::cli
