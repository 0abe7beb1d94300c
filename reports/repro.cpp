#include "isoloss/reports/formats.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <sstream>
#include <string_view>

#include "isoloss/reports/causes.h"
#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

constexpr std::string_view kReplayCommand =
    R"(command = [sys.executable, "-m", "isoloss", "replay", "/dev/stdin", *sys.argv[1:]])";

// Python refuses a file that is not valid UTF-8, even in a comment.
std::string comment(const std::string& text) {
  std::istringstream lines(plain_text(text));
  std::string block;
  for (std::string line; std::getline(lines, line);) block += line.empty() ? "#\n" : "# " + line + "\n";
  return block;
}

std::string replaying_script(const Result& result, const Invocation& invocation) {
  const Result bare{.subject = result.subject,
                    .variant = result.variant,
                    .model = result.model,
                    .property = result.property,
                    .reduction = result.reduction,
                    .verdict = result.verdict,
                    .counterexample = result.counterexample};
  const std::string report =
      nlohmann::json::parse(to_json({.invocation = invocation, .results = {bare}})).dump(-1, ' ', true);
  // An ASCII string of JSON is also one of Python.
  return fmt::format(R"(import subprocess
import sys

REPORT = {}

# This script takes the flags of `isoloss replay`.
{}
sys.exit(subprocess.run(command, input=REPORT, text=True).returncode)
)",
                     nlohmann::json(report).dump(), kReplayCommand);
}

}  // namespace

bool has_standalone_script(const Result& result) {
  return !result.script.empty() && result.script.find(kReplayCommand) == std::string::npos;
}

std::string repro_script(const Result& result, const SubjectInfo& subject, const Invocation& invocation) {
  // The first two lines are fixed, since Python looks there for the file's encoding.
  std::string text =
      "Shows a failure that isoloss found. It prints what is expected and what is observed, and exits with 1\n"
      "while the fault is there and with 0 once it is fixed.\n\n";
  text += fmt::format("Subject:  {} ({})\nProperty: {}\n", title_of(result), versions_text(subject), result.property);
  if (result.counterexample) text += fmt::format("Case:     {}\n", result.counterexample->summary);
  text += fmt::format("Seen:     {}\n", result.message);
  for (const Cause& cause : result.diagnosis.value_or(Diagnosis{}).causes)
    text += fmt::format("Cause:    {}\n", cause.explanation);
  return comment(text) + "\n" + (result.script.empty() ? replaying_script(result, invocation) : result.script);
}

}  // namespace isoloss::reports
