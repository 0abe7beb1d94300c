#include "outputs.h"

#include <fmt/format.h>

#include <array>
#include <filesystem>
#include <set>

#include "isoloss/reports/files.h"
#include "isoloss/reports/html/page.h"
#include "isoloss/reports/json.h"
#include "isoloss/reports/junit.h"
#include "isoloss/reports/markdown.h"
#include "usage_error.h"

namespace isoloss::cli {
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

bool is_stdout(const std::string& file) { return file == "-" || file == "/dev/stdout"; }

}  // namespace

void check_writable(const char* flag, const std::string& file) {
  if (file.empty() || is_stdout(file)) return;
  if (const auto why = reports::why_unwritable(file)) {
    throw UsageError(fmt::format("{}: cannot write '{}': {}; give another path", flag, file, *why));
  }
}

void write_output(const std::string& file, const std::string& text) {
  is_stdout(file) ? fmt::print("{}", text) : reports::write_file(file, text);
}

void Outputs::check() const {
  std::set<std::filesystem::path> taken;
  for (const Format& format : kFormats) {
    const std::string& file = this->*format.file;
    check_writable(format.flag, file);
    if (!file.empty() && file != "/dev/null" &&
        !taken.insert(std::filesystem::absolute(file).lexically_normal()).second) {
      throw UsageError(fmt::format("{}: another format goes to '{}' already", format.flag, file));
    }
  }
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

}  // namespace isoloss::cli
