#pragma once

#include <string>
#include <utility>
#include <vector>

#include "isoloss/reports/report.h"

namespace isoloss::commands {

// The files that a report is written to. An empty name is none, and "-" is standard output.
struct Outputs {
  std::string json;
  std::string junit;
  std::string html;
  std::string markdown;

  std::vector<std::pair<std::string, std::string>> by_flag() const;
  // Whether one of them takes standard output, which the text for people must then leave alone.
  bool takes_stdout() const;
  // One that cannot be written does not cost the others. Throws std::runtime_error at the end.
  void write(const reports::Report& report) const;
  // Those that would not replace what a file holds.
  Outputs into_new_files() const;

  bool operator==(const Outputs&) const = default;
};

bool is_stdout(const std::string& file);
void write_output(const std::string& file, const std::string& text);

}  // namespace isoloss::commands
