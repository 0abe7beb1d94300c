#include "isoloss/conformance/commands/outputs.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "isoloss/reports/files.h"
#include "isoloss/reports/formats.h"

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

namespace fs = std::filesystem;

bool is_same_file(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  return fs::equivalent(one, other, ignored) || reports::resolved(one) == reports::resolved(other);
}

// By how each format begins.
bool is_an_earlier_report(const fs::path& file) {
  constexpr std::array kMarks{"\"isoloss.report/", "\"isoloss.diff/", "<testsuites name=\"isoloss\"", "<title>isoloss",
                              "## isoloss"};
  const std::string head = reports::head_of(file);
  return head.empty() || std::ranges::any_of(kMarks, [&](const char* mark) { return head.find(mark) != head.npos; });
}

// A folder may be where the reports go too, so what an earlier run left there may be replaced.
bool is_read_from(const fs::path& folder, const fs::path& file) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored) || is_an_earlier_report(file)) return false;
  const fs::path within = reports::resolved(file).lexically_relative(reports::resolved(folder));
  if (!within.empty() && *within.begin() != "..") return true;
  // The hub's cache fills a model's folder with links.
  return std::ranges::any_of(fs::directory_iterator(folder, ignored),
                             [&](const fs::directory_entry& entry) { return fs::equivalent(entry, file, ignored); });
}

// A subject may import any module, so none is ever a place for a report.
bool is_source(const fs::path& file) { return file.extension() == ".py" || file.filename() == "pyproject.toml"; }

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

void ClaimedFiles::add_input(const fs::path& path, const std::string& what) { claims_.push_back({path, what}); }

bool ClaimedFiles::has(const fs::path& file) const {
  return std::ranges::any_of(claims_, [&](const Claim& claim) { return is_same_file(claim.path, file); });
}

std::optional<std::string> ClaimedFiles::claim_on(const fs::path& file, bool is_updated) const {
  for (const Claim& claim : claims_) {
    if (is_same_file(claim.path, file)) return claim.what;
    if (!is_updated && is_read_from(claim.path, file)) return "part of " + claim.what;
  }
  return std::nullopt;
}

void ClaimedFiles::add_output(const std::string& flag, const std::string& file, bool is_updated) {
  if (file.empty()) return;
  if (is_stdout(file)) {
    if (std::exchange(is_stdout_taken_, true)) {
      throw UsageError(fmt::format("{}: another format goes to standard output already", flag));
    }
    return;
  }
  if (reports::is_stream(file)) return;
  refuse_function_as_path(flag, file);
  std::optional<std::string> why = reports::why_unwritable(file);
  if (const auto claim = why ? std::nullopt : claim_on(file, is_updated)) why = "it is " + *claim;
  if (!why && (is_source(file) || is_source(reports::resolved(file)))) why = "it names a source file";
  if (why) throw UsageError(fmt::format("{}: cannot write '{}': {}; give another path", flag, file, *why));
  claims_.push_back({file, "the file of " + flag});
}

void ClaimedFiles::add_outputs(const Outputs& outputs) {
  for (const auto& [flag, file] : outputs.by_flag()) add_output(flag, file);
}

void refuse_function_as_path(const std::string& flag, const std::string& path) {
  const size_t colon = path.rfind(':');
  if (colon == std::string::npos) return;
  const fs::path file = path.substr(0, colon);
  if (std::error_code ignored; file.extension() == ".py" || fs::is_regular_file(file, ignored)) {
    throw UsageError(fmt::format("{0}: '{1}' is a subject, but {0} takes a path; write `{1} {0} PATH`", flag, path));
  }
}

}  // namespace isoloss::commands
