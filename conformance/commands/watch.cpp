#include <fmt/chrono.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "isoloss/conformance/commands/commands.h"
#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/probed.h"
#include "isoloss/conformance/commands/run.h"
#include "isoloss/conformance/subject/process.h"
#include "isoloss/conformance/watch/properties.h"
#include "isoloss/conformance/watch/trace_files.h"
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

class Watch {
 public:
  explicit Watch(Run& run) : run_(run), options_(run.arguments.watch), folder_(make_folder()), probed_(folder_) {}

  void perform() {
    const std::string failure = follow();
    const std::vector<Job> jobs = probed_.traces.jobs();
    probed_.traces.seal();
    if (jobs.empty()) {
      const std::string what =
          (failure.empty() ? "the command ended" : failure) + ", and " + probed_.what_was_missing();
      return run_.add({.name = script_among(options_.command), .versions = {{"isoloss", ISOLOSS_VERSION}}},
                      {{.property = conformance::kWatchRun, .message = what}}, "");
    }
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

  // Gives how the command failed, if it did. Whatever goes wrong here, it runs to its end.
  std::string follow() {
    conformance::UserCommand& command = probed_.start(run_.arguments, options_.command);
    std::optional<std::string> ending;
    for (int turn = 0; !(ending = command.wait()); ++turn) {
      if (turn % 3 == 0) look();
      if (options_.steps == 0 || !probed_.is_due_to_end()) continue;
      command.end();
      ending = "";
      break;
    }
    probed_.read();
    if (command.interruption() != 0) {
      run_.report.partial = true;
      run_.report.partial_reason =
          fmt::format("interrupted by signal {} ({})", command.interruption(), ::strsignal(command.interruption()));
    }
    return probed_.damage.empty() ? *ending : probed_.damage;
  }

  // Says what is known, at most once for each job and cause. Judging takes time from the training, so it is kept rare.
  void look() {
    has_news_ |= probed_.read();
    if (!has_news_ || Clock::now() < next_look_) return;
    has_news_ = false;
    const auto began = Clock::now();
    for (const Job& job : probed_.traces.jobs()) {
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

  Run& run_;
  const WatchArguments& options_;
  std::optional<conformance::Scratch> scratch_;
  fs::path folder_;
  ProbedCommand probed_;
  bool has_news_ = false;
  Clock::time_point next_look_;
  std::map<const RankTrace*, int> steps_judged_;
  std::set<const RankTrace*> told_;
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
