#pragma once

#include <string>
#include <vector>

#include "isoloss/reports/report.h"

namespace isoloss::cli {

// The files that a report is written to. An empty name is none, and "-" is standard output.
struct Outputs {
  std::string json;
  std::string junit;
  std::string html;
  std::string markdown;

  // Throws UsageError, so that a wrong path shows before the work is done.
  void check() const;
  // Whether one of them takes standard output, which the text for people must then leave alone.
  bool takes_stdout() const;
  // One that cannot be written does not cost the others. Throws std::runtime_error at the end.
  void write(const reports::Report& report) const;
};

void check_writable(const char* flag, const std::string& file);
void write_output(const std::string& file, const std::string& text);

}  // namespace isoloss::cli
