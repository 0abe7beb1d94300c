// Measures how far isoloss can be trusted: what it catches, what it names, and whether it cries wolf.
#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "measurements.h"

namespace isoloss::scorecard {
namespace {

bool print(const Detection& found) {
  fmt::print("Planted faults   {} on each seed, {} runs\n", found.faults, found.runs);
  fmt::print("  caught         {} of {}\n", found.caught, found.runs);
  fmt::print("  named rightly  {} of {} with a catalogued fault\n", found.named_rightly, found.catalogued_runs);
  fmt::print("  named wrongly  {} of {}\n", found.named_wrongly, found.runs);
  std::fflush(stdout);
  return found.runs > 0 && found.caught == found.runs && found.named_wrongly == 0 &&
         found.named_rightly >= 0.9 * found.catalogued_runs;
}

bool print(const Alarms& alarms) {
  const auto [fp32, bf16, fp16] = alarms.cases;
  fmt::print("Right subjects   {}, with {} cases: {} in fp32, {} in bf16, {} in fp16\n", alarms.subjects,
             fp32 + bf16 + fp16, fp32, bf16, fp16);
  fmt::print("  judgements     {}, and {} discarded\n", alarms.judged, alarms.discarded);
  fmt::print("  false alarms   {}\n", alarms.false_alarms);
  fmt::print("  errors         {}\n", alarms.errors);
  fmt::print("  largest error  {:.0f}% of its tolerance\n", 100 * alarms.nearest);
  return alarms.judged > 0 && alarms.false_alarms == 0 && alarms.errors == 0;
}

int run(int argc, char** argv) {
  Plan plan;
  CLI::App app("Prints the scorecard. Exits with 1 after a miss, a wrong name, a false alarm, or under 90% of names.");
  app.add_option("--seeds", plan.seeds, "Seeds for each planted fault")
      ->capture_default_str()
      ->check(CLI::NonNegativeNumber);
  app.add_option("--cases", plan.cases, "Least number of cases for the right subjects")
      ->capture_default_str()
      ->check(CLI::NonNegativeNumber);
  app.add_option("--first-seed", plan.first_seed, "The first seed, so that a measurement can be fresh, or go in parts")
      ->capture_default_str()
      ->check(CLI::PositiveNumber);
  app.add_option("--jobs", plan.jobs, "Workers")->capture_default_str()->check(CLI::Range(1, 256));
  app.add_option("--only", plan.only, "Pattern of the planted or right loops to run");
  app.add_flag("--every-property", plan.every_property,
               "Judge every property of a planted fault, not only the first that catches it");
  CLI11_PARSE(app, argc, argv);
  const bool detects = plan.seeds == 0 || print(measure_detection(plan));
  const bool is_quiet = plan.cases == 0 || print(measure_alarms(plan));
  return detects && is_quiet ? 0 : 1;
}

}  // namespace
}  // namespace isoloss::scorecard

int main(int argc, char** argv) try {
  return isoloss::scorecard::run(argc, argv);
} catch (const std::exception& error) {
  std::fprintf(stderr, "scorecard: %s\n", error.what());
  return 3;
}
