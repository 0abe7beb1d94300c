#include "isoloss/conformance/commands/commands.h"

#include <fmt/format.h>

#include "isoloss/conformance/commands/outputs.h"
#include "isoloss/conformance/commands/paths.h"
#include "isoloss/conformance/commands/run.h"
#include "isoloss/conformance/subject/message.h"
#include "isoloss/conformance/subject/process.h"
#include "isoloss/reports/formats.h"
#include "isoloss/reports/known_failures.h"
#include "isoloss/reports/words.h"

namespace isoloss::commands {
namespace {

using Json = nlohmann::json;

// The peers are Python, so a worker measures them and our ops side by side.
void measure(Run& run, const BenchArguments& bench, std::string& log) {
  constexpr conformance::Seconds kLongest{7200};
  conformance::Process worker(python_worker(""), log);
  Json request{{"protocol", conformance::kProtocolVersion},
               {"op", "bench"},
               {"device", run.arguments.device},
               {"size", bench.size},
               {"threads", bench.threads}};
  const Json known = Json::parse(worker.exchange(conformance::pack(request), kLongest));
  if (known.at("status") != "ok") throw std::runtime_error(known.at("message").get<std::string>());
  run.report.environment.merge(known.at("environment").get<std::map<std::string, std::string>>());

  const auto names = known.at("names").get<std::vector<std::string>>();
  for (const std::string& name : names) {
    if (!reports::matches("*" + bench.only + "*", name)) continue;
    run.progress.show_briefly("measuring " + name);
    request["name"] = name;
    auto rows =
        reports::parse_benchmarks(worker.exchange(conformance::pack(request), kLongest), "the benchmark's reply");
    for (reports::Benchmark& row : rows) run.secrets.hide(row.message);
    run.print(reports::benchmarks_text(rows));
    run.report.benchmarks.insert(run.report.benchmarks.end(), rows.begin(), rows.end());
  }
  if (run.report.benchmarks.empty()) {
    throw UsageError(fmt::format("--only: nothing matches '{}'; there are {}", bench.only, fmt::join(names, ", ")));
  }
}

}  // namespace

reports::ExitStatus run_bench(const Arguments& arguments, const BenchArguments& bench) {
  Run run(arguments);
  run.closing_text = [] { return ""; };
  return run.perform([&] {
    std::string log;
    try {
      measure(run, bench, log);
    } catch (const conformance::WorkerLost& lost) {
      run.report.partial = true;
      run.report.partial_reason = lost.what();
      run.secrets.hide(log);
      run.print(reports::note_text(reports::last_lines(log)));
    }
  });
}

}  // namespace isoloss::commands
