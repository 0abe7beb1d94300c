#include <fcntl.h>
#include <fmt/chrono.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "isoloss/conformance/commands/commands.h"
#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/paths.h"
#include "isoloss/conformance/commands/run.h"
#include "isoloss/conformance/subject/process.h"
#include "isoloss/conformance/subject/user_command.h"
#include "isoloss/conformance/watch/properties.h"
#include "isoloss/conformance/watch/trace_files.h"
#include "isoloss/reports/files.h"
#include "isoloss/reports/words.h"

namespace isoloss::commands {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using conformance::Job;
using conformance::RankTrace;
using conformance::TraceFolder;

// Fewer steps could follow a rule by chance.
constexpr int kStepsForAVerdict = 4;
// Under --steps, how long the ranks that have stopped wait for the others.
constexpr std::chrono::seconds kStragglers{10};

void add_verdicts(Run& run, const std::vector<Job>& jobs, const std::string& failure) {
  std::map<std::string, int> runs;
  for (const Job& job : jobs) {
    auto [subject, results] = judge_job(job, run.arguments.watch.reduction, &job == &jobs.back() ? failure : "");
    const int number = ++runs[subject.name];
    for (reports::Result& result : results) {
      if (number > 1) result.variant = fmt::format("run-{}", number);
      run.secrets.hide(result);
    }
    run.print("\n" + reports::subject_text(subject, run.style) +
              reports::verdicts_text(results, {.colour = run.style.colour, .verbose = true}));
    run.add(subject, results, "");
  }
}

// For a command that left no trace, the subject is what looks like its script.
void add_nothing_seen(Run& run, const fs::path& folder, const std::string& failure) {
  const std::vector<std::string>& command = run.arguments.watch.command;
  const auto script = std::ranges::find_if(
      command, [](const std::string& word) { return word.ends_with(".py") || word.ends_with(".sh"); });
  const std::string what =
      fs::exists(folder / "torch-was-imported")
          ? "none of its processes called backward"
          : "none of its Python processes imported torch with the probe. The probe comes in through PYTHONPATH, so a "
            "script that sets PYTHONPATH must keep its value, and Python must run without -I, -E and -S";
  run.add({.name = script == command.end() ? command.front() : *script, .versions = {{"isoloss", ISOLOSS_VERSION}}},
          {{.property = conformance::kWatchRun,
            .message = (failure.empty() ? "the command ended" : failure) + ", and " + what}},
          "");
}

class Watch {
 public:
  explicit Watch(Run& run) : run_(run), options_(run.arguments.watch), folder_(make_folder()), traces_(folder_) {
    lock_ = ::open((folder_ / "lock").c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0666);
    if (lock_ < 0 || ::flock(lock_, LOCK_EX) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot lock " + folder_.string());
  }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { ::close(lock_); }

  void perform() {
    std::string failure = follow();
    const std::vector<Job> jobs = traces_.jobs();
    traces_.seal();
    if (jobs.empty()) return add_nothing_seen(run_, folder_, failure);
    add_verdicts(run_, jobs, failure);
    if (scratch_ && std::ranges::all_of(jobs, &Job::is_whole)) return;
    const fs::path kept = scratch_ ? traces_below("isoloss-out") : folder_;
    if (scratch_) fs::copy(folder_, kept);
    run_.print(reports::note_text("The traces are in " + kept.lexically_proximate(fs::current_path()).string() + "."));
  }

 private:
  static fs::path traces_below(const fs::path& out) {
    std::array<char, 256> host{};
    ::gethostname(host.data(), host.size() - 1);
    const fs::path folder =
        out / "traces" /
        fmt::format("{:%Y%m%d-%H%M%S}-{}-{}", fmt::gmtime(std::time(nullptr)), host.data(), ::getpid());
    fs::create_directories(folder);
    return fs::absolute(folder);
  }

  fs::path make_folder() {
    return run_.arguments.out.empty() ? scratch_.emplace().path() : traces_below(run_.arguments.out);
  }

  std::map<std::string, std::string> variables() const {
    const char* const users = std::getenv("PYTHONPATH");
    const std::string boot = python_package() / "probe" / "boot";
    return {{"PYTHONPATH", users == nullptr || *users == '\0' ? boot : boot + ":" + users},
            {"ISOLOSS_WATCH", folder_},
            {"ISOLOSS_WATCH_FROM", fs::current_path()},
            {"ISOLOSS_WATCH_STEPS", std::to_string(options_.steps)}};
  }

  // Gives how the command failed, if it did. Whatever goes wrong here, it runs to its end.
  std::string follow() {
    std::optional<conformance::UserCommand> command;
    try {
      if (!run_.arguments.folder.empty()) fs::current_path(run_.arguments.folder);
      command.emplace(options_.command, variables());
      fs::current_path(start_);
    } catch (const std::system_error& error) {
      throw UsageError(fmt::format("{}; give the command as you would type it, after --", error.what()));
    }
    std::optional<std::string> ending;
    for (int turn = 0; !(ending = command->wait()); ++turn) {
      if (turn % 3 == 0) look();
      if (!is_due_to_end()) continue;
      command->end();
      ending = "";
      break;
    }
    read();
    if (command->interruption() != 0) {
      run_.report.partial = true;
      run_.report.partial_reason =
          fmt::format("interrupted by signal {} ({})", command->interruption(), ::strsignal(command->interruption()));
    }
    return damage_.empty() ? *ending : damage_;
  }

  bool read() {
    try {
      return damage_.empty() && traces_.read();
    } catch (const reports::InputError& error) {
      damage_ = error.what();
      ::flock(lock_, LOCK_UN);  // The probe then switches itself off.
      return false;
    }
  }

  // Says what is known, at most once for each job and cause. Judging takes time from the training, so it is kept rare.
  void look() {
    has_news_ |= read();
    if (!has_news_ || Clock::now() < next_look_) return;
    has_news_ = false;
    const auto began = Clock::now();
    for (const Job& job : traces_.jobs()) {
      int steps = INT32_MAX;
      for (const RankTrace* rank : job.ranks) steps = std::min(steps, rank->steps);
      if (steps < kStepsForAVerdict || std::exchange(steps_judged_[&job.first()], steps) == steps) continue;
      const std::vector<reports::Result> results = judge_job(job, options_.reduction, "").results;
      for (const reports::Result& result : results) {
        if (reports::is_finding(result.verdict)) run_.announce(job.first().script, result);
      }
      const auto weights = std::ranges::find(results, "watch/token-weights", &reports::Result::property);
      if (!told_.insert(&job.first()).second ||
          std::ranges::any_of(results, reports::is_finding, &reports::Result::verdict))
        continue;
      const bool holds = weights->verdict == reports::Verdict::kPass;
      fmt::print(stderr, "isoloss: {} after {} steps: {}\n", holds ? "no fault" : "no verdict", steps,
                 reports::printable(weights->message));
    }
    next_look_ = Clock::now() + (50 * (Clock::now() - began));
  }

  bool is_due_to_end() {
    std::vector<const RankTrace*> ranks;
    for (const Job& job : options_.steps > 0 ? traces_.jobs() : std::vector<Job>()) {
      if (std::ranges::any_of(job.ranks, &RankTrace::is_waiting)) ranks = job.ranks;
    }
    if (ranks.empty()) return false;
    if (!first_stop_) first_stop_ = Clock::now();
    return std::ranges::all_of(ranks, &RankTrace::is_waiting) || Clock::now() > *first_stop_ + kStragglers;
  }

  Run& run_;
  const WatchArguments& options_;
  fs::path start_ = fs::current_path();
  std::optional<conformance::Scratch> scratch_;
  fs::path folder_;
  TraceFolder traces_;
  int lock_ = -1;
  std::string damage_;
  bool has_news_ = false;
  Clock::time_point next_look_;
  std::map<const RankTrace*, int> steps_judged_;
  std::set<const RankTrace*> told_;
  std::optional<Clock::time_point> first_stop_;
};

// Of each script, the latest run.
void judge_saved(Run& run) {
  const std::string& folder = run.arguments.watch.from;
  if (std::error_code ignored; !fs::is_directory(folder, ignored))
    throw UsageError(fmt::format("--from: there is no folder '{}'", folder));
  TraceFolder traces(folder);
  traces.read();
  traces.require_sealed();
  std::map<std::string, Job> latest;
  for (const Job& job : traces.jobs()) latest[job.first().script] = job;
  if (latest.empty())
    throw UsageError(fmt::format("--from: '{}' holds no trace; give the folder that was given to --out", folder));
  std::vector<Job> jobs;
  for (const auto& [script, job] : latest) jobs.push_back(job);
  add_verdicts(run, jobs, "");
  if (const size_t older = traces.jobs().size() - jobs.size(); older > 0) {
    run.print(reports::note_text(fmt::format("The folder also holds traces of {}, which were left out.",
                                             reports::counted(older, "earlier run"))));
  }
}

}  // namespace

reports::ExitStatus run_watch(const Arguments& arguments) {
  const WatchArguments& options = arguments.watch;
  if (options.command.empty() == options.from.empty()) {
    throw UsageError("give either a command, as in `isoloss watch -- python train.py`, or --from DIR");
  }
  if (!options.from.empty() && options.steps > 0)
    throw UsageError("--steps ends a command, and --from runs none; leave one out");
  Run run(arguments);
  run.style.shows_seed = false;
  return run.perform([&] { options.from.empty() ? Watch(run).perform() : judge_saved(run); });
}

}  // namespace isoloss::commands
