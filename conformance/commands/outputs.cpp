#include "isoloss/conformance/commands/outputs.h"

#include <fmt/format.h>

#include <array>

#include "isoloss/reports/files.h"
#include "isoloss/reports/html/page.h"
#include "isoloss/reports/json.h"
#include "isoloss/reports/junit.h"
#include "isoloss/reports/markdown.h"

namespace isoloss::commands {
namespace {

struct Format {
  const char* flag;
  std::string Outputs::* file;
  std::string (*render)(const reports::Report&);
};

constexpr std::array<Format, 4> kFormats{{{"--json", &Outputs::json, reports::to_json},
                                          {"--junit", &Outputs::junit, reports::to_junit},
                                          {"--html", &Outputs::html, reports::to_html},
                                          {"--markdown", &Outputs::markdown, reports::to_markdown}}};

}  // namespace

bool is_stdout(const std::string& file) { return file == "-" || file == "/dev/stdout"; }

void write_output(const std::string& file, const std::string& text) {
  is_stdout(file) ? fmt::print("{}", text) : reports::write_file(file, text);
}

std::vector<std::pair<std::string, std::string>> Outputs::by_flag() const {
  std::vector<std::pair<std::string, std::string>> files;
  for (const Format& format : kFormats) files.emplace_back(format.flag, this->*format.file);
  return files;
}

Outputs Outputs::into_new_files() const {
  Outputs harmless = *this;
  for (const Format& format : kFormats) {
    std::string& file = harmless.*format.file;
    if (!is_stdout(file) && !reports::head_of(file).empty()) file.clear();
  }
  return harmless;
}

bool Outputs::takes_stdout() const {
  return is_stdout(json) || is_stdout(junit) || is_stdout(html) || is_stdout(markdown);
}

void Outputs::write(const reports::Report& report) const {
  std::vector<std::string> problems;
  for (const Format& format : kFormats) {
    try {
      if (!(this->*format.file).empty()) write_output(this->*format.file, format.render(report));
    } catch (const std::system_error& error) {
      problems.emplace_back(error.what());
    }
  }
  if (!problems.empty()) throw std::runtime_error(fmt::format("{}", fmt::join(problems, "; ")));
}

}  // namespace isoloss::commands
