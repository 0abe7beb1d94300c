#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <list>

#include "isoloss/conformance/commands/commands.h"
#include "isoloss/conformance/commands/probed.h"
#include "isoloss/conformance/commands/run.h"
#include "isoloss/conformance/commands/shield.h"
#include "isoloss/conformance/subject/interruption.h"
#include "isoloss/conformance/subject/process.h"
#include "isoloss/conformance/vary/comparison.h"
#include "isoloss/reports/words.h"

namespace isoloss::commands {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using conformance::Seconds;
using conformance::Split;
using conformance::SplitRun;

constexpr Seconds kTimeout{1800};
constexpr Seconds kIdleTimeout{30};
constexpr std::streamoff kMostLogBytes = 1 << 18;

constexpr const char* kHowRunsDiffer =
    "To be comparable, the runs had equal seeds, one order of samples, no dropout, no compilation, and weights that "
    "stayed as they began. A fault that is the same under every split cannot show.";

std::string end_of(const fs::path& log) {
  std::ifstream file(log, std::ios::ate);
  file.seekg(std::max<std::streamoff>(0, file.tellg() - kMostLogBytes));
  return {std::istreambuf_iterator<char>(file), {}};
}

class Vary {
 public:
  explicit Vary(Run& run) : run_(run), options_(run.arguments.watch), comparison_{options_.command} {}

  void perform(std::vector<Split> splits) {
    splits.insert(splits.begin(), splits.front());
    fs::create_directory(scratch_.path() / "seeds");
    for (const Split& split : splits) {
      run_.progress.show(fmt::format("run {} of {}: {}", comparison_.runs.size() + 1, splits.size(), split.text()), "");
      comparison_.runs.push_back(run_split(split));
      if (comparison_.runs.size() <= 2 && !comparison_.runs.back().problem.empty()) break;
    }
    std::vector<reports::Result> results = judge_splits(comparison_);
    for (reports::Result& result : results) run_.secrets.hide(result);
    const conformance::Job& job = comparison_.runs.front().job;
    reports::SubjectInfo subject{script_among(options_.command), {{"isoloss", ISOLOSS_VERSION}}, {kHowRunsDiffer}};
    if (!job.ranks.empty()) subject = {job.first().script, job.first().versions, subject.notes};
    run_.print(reports::subject_text(subject, run_.style) +
               reports::verdicts_text(results, {.colour = run_.style.colour, .verbose = true}));
    run_.add(subject, results, log_);
  }

 private:
  SplitRun run_split(const Split& split) {
    const fs::path folder = scratch_.path() / std::to_string(comparison_.runs.size());
    for (const char* part : {"traces", "out"}) fs::create_directories(folder / part);
    const Shield shield(scratch_.path(), folder / "shield");
    std::map<std::string, std::string> variables = shield.variables();
    variables.insert({{"ISOLOSS_VARY_BATCH", std::to_string(split.batch)},
                      {"ISOLOSS_VARY_TOTAL", std::to_string(options_.total)},
                      {"ISOLOSS_VARY_SEEDS", scratch_.path() / "seeds"},
                      {"PYTHONHASHSEED", "0"},
                      {"PYTHONUNBUFFERED", "1"},
                      {"PYTORCH_JIT", "0"},
                      {"TORCHDYNAMO_DISABLE", "1"}});
    ProbedCommand probed(folder / "traces");
    conformance::UserCommand& command =
        probed.start(run_.arguments, filled(options_.command, split, folder / "out"), variables, folder / "log");
    const std::string failure = follow(probed, command);
    command.end();
    if (command.interruption() != 0) {
      throw conformance::Interrupted(
          fmt::format("interrupted by signal {} ({})", command.interruption(), ::strsignal(command.interruption())));
    }
    probed.read();
    std::error_code ignored;
    fs::remove_all(folder / "out", ignored);

    std::string output = end_of(folder / "log");
    run_.secrets.hide(output);
    log_ += fmt::format("--- {}\n{}", split.text(), output);
    SplitRun result{split, {}, probed.damage};
    const std::vector<conformance::Job> jobs = traces_.emplace_back(std::move(probed.traces)).jobs();
    if (!jobs.empty()) result.job = jobs.back();
    if (result.problem.empty()) result.problem = problem_of(result.job, failure, probed);
    if (!failure.empty()) result.details = reports::last_lines(output);
    return result;
  }

  // Gives how the command failed, if it did.
  std::string follow(ProbedCommand& probed, conformance::UserCommand& command) const {
    const auto began = Clock::now();
    auto last_work = began;
    double worked = 0;
    for (int turn = 0; command.interruption() == 0; ++turn) {
      if (const std::optional<std::string> ending = command.wait()) return *ending;
      probed.read();
      const auto has_fault = [](const conformance::Job& job) {
        return std::ranges::any_of(job.ranks, [](const auto* rank) { return !rank->fault.empty(); });
      };
      if (probed.is_due_to_end() || std::ranges::any_of(probed.traces.jobs(), has_fault)) break;
      if (const double now = turn % 10 == 0 ? conformance::work_of_descendants(::getpid()) : worked;
          std::abs(now - worked) > 0.5)
        worked = now, last_work = Clock::now();
      if (!options_.timeout && Clock::now() > last_work + kIdleTimeout)
        return fmt::format("the command hung: it did no work for {:g} s (--timeout lets it wait longer)",
                           kIdleTimeout.count());
      if (const Seconds limit = options_.timeout.value_or(kTimeout); Clock::now() > began + limit)
        return fmt::format("the command hung, or needs more than the {:g} s of --timeout", limit.count());
    }
    return "";
  }

  // What a script does after the steps that are compared is of no concern.
  std::string problem_of(const conformance::Job& job, const std::string& failure, const ProbedCommand& probed) const {
    if (job.ranks.empty())
      return (failure.empty() ? "the command ended" : failure) + ", and " + probed.what_was_missing();
    for (const conformance::RankTrace* rank : job.ranks) {
      if (!rank->fault.empty()) return rank->fault;
    }
    const int steps = job.first().updates.empty() ? 0 : job.first().updates.rbegin()->first.first;
    if (!failure.empty() && steps < options_.steps)
      return fmt::format("{} after {}", failure, reports::counted(steps, "step"));
    return steps > 0 ? "" : "the script called backward, but never stepped a torch.optim.Optimizer";
  }

  Run& run_;
  const WatchArguments& options_;
  conformance::Scratch scratch_;
  std::list<conformance::TraceFolder> traces_;
  conformance::Comparison comparison_;
  std::string log_;
};

}  // namespace

reports::ExitStatus run_vary(Arguments arguments) {
  WatchArguments& options = arguments.watch;
  if (options.steps == 0) options.steps = 2;
  const std::vector<Split> splits =
      conformance::plan_splits(options.command, options.total, arguments.settings.max_world.value_or(2));
  if (splits.size() == 1) {
    throw UsageError(
        conformance::has_placeholder(options.command, "world")
            ? "no world size from 2 to --max-world divides --total, so there is nothing to vary"
            : "the command has none of the placeholders {batch}, {accum} and {world}, so there is nothing to vary; "
              "write, for example, `isoloss vary -- python train.py --batch-size {batch} --accum {accum}`");
  }
  Run run(arguments);
  run.style.shows_seed = false;
  return run.perform([&] { Vary(run).perform(splits); });
}

}  // namespace isoloss::commands
