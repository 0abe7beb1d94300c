#include "isoloss/conformance/commands/probed.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>

#include "isoloss/conformance/commands/paths.h"
#include "isoloss/reports/files.h"

namespace isoloss::commands {
namespace {

namespace fs = std::filesystem;
using conformance::RankTrace;

// How long the ranks that have stopped wait for the others.
constexpr std::chrono::seconds kStragglers{10};

}  // namespace

ProbedCommand::ProbedCommand(const fs::path& folder)
    : traces(folder), folder_(folder), lock_(::open((folder / "lock").c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0666)) {
  if (lock_ < 0 || ::flock(lock_, LOCK_EX) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot lock " + folder_.string());
}

ProbedCommand::~ProbedCommand() { ::close(lock_); }

conformance::UserCommand& ProbedCommand::start(const Arguments& arguments, const std::vector<std::string>& words,
                                               std::map<std::string, std::string> variables, const fs::path& log) try {
  const fs::path here = fs::current_path();
  if (!arguments.folder.empty()) fs::current_path(arguments.folder);
  variables.insert({{"PYTHONPATH", led_by(python_package() / "probe" / "boot", "PYTHONPATH")},
                    {"ISOLOSS_WATCH", folder_},
                    {"ISOLOSS_WATCH_FROM", fs::current_path()},
                    {"ISOLOSS_WATCH_STEPS", std::to_string(arguments.watch.steps)}});
  command_.emplace(words, variables, log);
  fs::current_path(here);
  return *command_;
} catch (const std::system_error& error) {
  throw UsageError(fmt::format("{}; give the command as you would type it, after --", error.what()));
}

bool ProbedCommand::read() {
  try {
    return damage.empty() && traces.read();
  } catch (const reports::InputError& error) {
    damage = error.what();
    ::flock(lock_, LOCK_UN);
    return false;
  }
}

bool ProbedCommand::is_due_to_end() {
  std::vector<const RankTrace*> ranks;
  for (const conformance::Job& job : traces.jobs()) {
    if (std::ranges::any_of(job.ranks, &RankTrace::is_waiting)) ranks = job.ranks;
  }
  if (ranks.empty()) return false;
  const auto now = std::chrono::steady_clock::now();
  if (!first_stop_) first_stop_ = now;
  return std::ranges::all_of(ranks, &RankTrace::is_waiting) || now > *first_stop_ + kStragglers;
}

std::string ProbedCommand::what_was_missing() const {
  if (fs::exists(folder_ / "torch-was-imported")) return "none of its processes called backward";
  return "none of its Python processes imported torch with the probe. The probe comes in through PYTHONPATH, so a "
         "script that sets PYTHONPATH must keep its value, and Python must run without -I, -E and -S";
}

std::string script_among(const std::vector<std::string>& command) {
  const auto script = std::ranges::find_if(
      command, [](const std::string& word) { return word.ends_with(".py") || word.ends_with(".sh"); });
  return script == command.end() ? command.front() : *script;
}

std::string led_by(const std::string& first, const char* variable) {
  const char* const rest = std::getenv(variable);
  return rest == nullptr || *rest == '\0' ? first : first + ":" + rest;
}

}  // namespace isoloss::commands
