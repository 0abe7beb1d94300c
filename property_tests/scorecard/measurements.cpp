#include "measurements.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <iterator>
#include <mutex>
#include <numeric>
#include <sstream>

#include "isoloss/conformance/run/runner.h"
#include "isoloss/conformance/run/settings.h"
#include "isoloss/conformance/subject/worker.h"
#include "isoloss/subjects/in_process_engine.h"

namespace isoloss::scorecard {
namespace {

using conformance::Subject;
using reports::Result;

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream words(text);
  return {std::istream_iterator<std::string>(words), {}};
}

bool matches(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

conformance::Worker worker_for(const std::string& file) {
  return {{ISOLOSS_ROOT "/.venv/bin/python", ISOLOSS_ROOT "/python/isoloss/worker/start.py"},
          {.subject = ISOLOSS_ROOT "/property_tests/planted/" + file + ":train"}};
}

void in_parallel(int jobs, const std::function<void()>& work) {
  std::vector<std::future<void>> running;
  running.reserve(jobs);
  for (int job = 0; job < jobs; ++job) running.push_back(std::async(std::launch::async, work));
  for (std::future<void>& job : running) job.get();
}

void tell(const std::string& what, const Result& result, uint64_t seed) {
  fmt::print("{}: {} {} (seed {}): {}; {} {}\n", what, result.variant, result.property, seed,
             result.counterexample ? result.counterexample->summary : "", result.message,
             result.diagnosis ? result.diagnosis->measurement : "");
  std::fflush(stdout);
}

// Counts a subject's cases, and spares it the writing of repro scripts.
class Counted : public Subject {
 public:
  explicit Counted(Subject& subject) : subject_(subject) {}
  const conformance::Declaration& declaration() const override { return subject_.declaration(); }
  conformance::Trace run(const conformance::Case& c, const conformance::Weights& initial,
                         const conformance::RunOptions& options) override {
    ++cases.at(static_cast<size_t>(c.dtype));
    return subject_.run(c, initial, options);
  }

  std::array<int64_t, 3> cases{};

 private:
  Subject& subject_;
};

// planted/registry.py gives each variant the note "NAME | FAULTS | PATTERNS".
struct Planted {
  std::vector<std::string> faults;
  std::string property;  // the first that must catch it
};

Planted planted_of(const std::string& note) {
  const size_t first = note.find('|');
  const size_t last = note.rfind('|');
  return {words_of(note.substr(first + 1, last - first - 1)),
          conformance::selected_properties({.properties = {words_of(note.substr(last + 1)).at(0)}}).at(0)->name};
}

std::vector<Result> findings_of(Subject& variant, const conformance::Settings& settings) {
  Counted subject(variant);
  conformance::ReferenceOracle oracle;
  std::vector<Result> results = check(subject, oracle, settings);
  std::erase_if(results, [](const Result& result) { return !reports::is_finding(result.verdict); });
  return results;
}

void score(const Planted& planted, const std::vector<Result>& findings, uint64_t seed, Detection& detection) {
  bool is_right = false;
  bool is_wrong = false;
  for (const Result& result : findings) {
    const std::vector<std::string> named = faults_of(result);
    if (std::ranges::any_of(named,
                            [&](const std::string& id) { return std::ranges::count(planted.faults, id) == 0; })) {
      is_wrong = true;
      tell(fmt::format("named wrongly as {}", fmt::join(named, " and ")), result, seed);
    } else if (named.empty() && !planted.faults.empty()) {
      tell("not named", result, seed);
    }
    is_right = is_right || (!named.empty() && std::ranges::is_permutation(named, planted.faults));
  }
  ++detection.runs;
  detection.caught += findings.empty() ? 0 : 1;
  detection.catalogued_runs += planted.faults.empty() ? 0 : 1;
  detection.named_rightly += is_right && !is_wrong ? 1 : 0;
  detection.named_wrongly += is_wrong ? 1 : 0;
}

void detect_in(const std::string& file, const Plan& plan, Detection& detection) {
  std::mutex mutex;
  std::atomic<size_t> next = 0;
  in_parallel(plan.jobs, [&] {
    conformance::Worker worker = worker_for(file);
    const conformance::LoadedSubject loaded = worker.load();
    for (size_t i = next++; i < loaded.variants.size(); i = next++) {
      Subject& variant = *loaded.variants[i];
      if (!matches(plan.only, variant.declaration().variant)) continue;
      const Planted planted = planted_of(loaded.notes.at(i));
      for (int run = 1; run <= plan.seeds; ++run) {
        const auto seed = static_cast<uint64_t>(plan.first_seed + run - 1);
        // A default run has the same cases for that property, and more besides. It takes many times as long.
        std::vector<Result> findings;
        if (!plan.every_property) findings = findings_of(variant, {.properties = {planted.property}, .seed = seed});
        if (findings.empty()) findings = findings_of(variant, {.seed = seed});
        const std::scoped_lock lock(mutex);
        if (findings.empty()) fmt::print("missed: {} (seed {})\n", variant.declaration().variant, seed);
        detection.faults += run == 1 ? 1 : 0;
        score(planted, findings, seed, detection);
      }
    }
  });
}

void score(const std::vector<Result>& results, uint64_t seed, Alarms& alarms) {
  for (const Result& result : results) {
    alarms.judged += result.cases;
    alarms.discarded += result.discarded;
    if (reports::is_finding(result.verdict)) {
      ++alarms.false_alarms;
      tell("false alarm", result, seed);
    } else if (result.verdict == reports::Verdict::kError) {
      ++alarms.errors;
      tell("error", result, seed);
    } else if (result.tolerance > 0 &&
               result.variant != "rounded-log") {  // whose rounding uses up its allowance by design
      alarms.nearest = std::max(alarms.nearest, result.error / result.tolerance);
    }
  }
}

}  // namespace

Detection measure_detection(const Plan& plan) {
  Detection detection;
  for (const char* file : {"faults.py", "pipeline_faults.py", "mesh_faults.py"}) detect_in(file, plan, detection);
  return detection;
}

Alarms measure_alarms(const Plan& plan) {
  Alarms alarms;
  std::mutex mutex;
  const size_t first = plan.first_seed - 1;
  size_t next = first;
  in_parallel(plan.jobs, [&] {
    conformance::Worker worker = worker_for("right_loops.py");
    conformance::LoadedSubject loaded = worker.load();
    loaded.variants.push_back(std::move(subjects::load_in_process_engine().variants.front()));
    std::erase_if(loaded.variants, [&](const auto& each) { return !matches(plan.only, each->declaration().variant); });
    conformance::ReferenceOracle oracle;
    const size_t count = loaded.variants.size();
    std::unique_lock lock(mutex);
    // Each subject has a turn, however few cases are asked for, and each turn has a seed of its own.
    while (count > 0 && (next < first + count || std::reduce(alarms.cases.begin(), alarms.cases.end()) < plan.cases)) {
      const size_t turn = next++;
      Counted subject(*loaded.variants[turn % count]);
      lock.unlock();
      const int cases = plan.cases < 10'000 ? 3 : 24;
      const std::vector<Result> results = check(subject, oracle, {.seed = turn + 1, .cases = cases});
      lock.lock();
      alarms.subjects = static_cast<int>(count);
      std::ranges::transform(alarms.cases, subject.cases, alarms.cases.begin(), std::plus());
      score(results, turn + 1, alarms);
    }
  });
  return alarms;
}

}  // namespace isoloss::scorecard
