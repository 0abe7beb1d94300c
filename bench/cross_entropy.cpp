// The CPU kernels of the cross-entropy on their own: bf16, one thread, in place, and no Torch. `isoloss bench` runs
// this beside the ops and their peers.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "isoloss/kernels/backend.h"

namespace isoloss::kernels {
namespace {

constexpr int64_t kRows = 1024;
constexpr int64_t kVocab = 50257;

double value_of(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

struct Problem {
  std::vector<uint16_t> logits = std::vector<uint16_t>(kRows * kVocab);
  std::vector<uint16_t> scratch = logits;
  std::vector<int64_t> targets = std::vector<int64_t>(kRows);
  std::vector<RowStats> stats = std::vector<RowStats>(kRows);
  Totals totals{1, 1};

  Problem() {
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, 2);
    // A prime period, so that no two rows are equal.
    for (size_t i = 0; i < logits.size(); ++i) {
      logits[i] = i < 1000003 ? std::bit_cast<uint32_t>(normal(random)) >> 16 : logits[i - 1000003];
    }
    for (int64_t& target : targets) target = static_cast<int64_t>(random() % kVocab);
  }

  void refill() { std::memcpy(scratch.data(), logits.data(), logits.size() * sizeof(uint16_t)); }

  RowArgs args(const Objective& objective) {
    const Layout starts{1, {kRows}, {kVocab}};
    return {objective, Dtype::kBfloat16, {scratch.data(), starts, kVocab}, kRows, 0, targets.data(),
            &totals,   stats.data(),     {scratch.data(), starts, kVocab}};
  }

  // The largest error of a gradient, in units of bf16's last place, over a sample of the rows.
  double error(const Objective& objective) const {
    double worst = 0;
    for (int64_t row = 0; row < kRows; row += 93) {
      const auto capped = [&](int64_t i) {
        const double z = value_of(logits[row * kVocab + i]);
        return objective.softcap == 0 ? z : objective.softcap * std::tanh(z / objective.softcap);
      };
      double sum = 0;
      for (int64_t i = 0; i < kVocab; ++i) sum += std::exp(capped(i));
      for (int64_t i = 0; i < kVocab; ++i) {
        const double probability = std::exp(capped(i)) / sum;
        const double wanted =
            objective.label_smoothing / kVocab + (i == targets[row]) * (1 - objective.label_smoothing);
        const double slope = objective.softcap == 0 ? 1 : 1 - std::pow(capped(i) / objective.softcap, 2);
        const double off = std::abs(value_of(scratch[row * kVocab + i]) - (probability - wanted) * slope) /
                           (0x1p-7 * std::max(probability, wanted));
        if (!(off <= worst)) worst = std::isnan(off) ? INFINITY : off;
      }
    }
    return worst;
  }
};

enum class Work { kCopy, kFused, kTwoPasses };

void kernel(benchmark::State& state, Work work, Objective objective) {
  static Problem problem;
  const CrossEntropyKernels kernels = cpu::cross_entropy_kernels();
  const auto run = [&] {
    problem.refill();
    const auto start = std::chrono::steady_clock::now();
    if (work == Work::kCopy) problem.refill();
    if (work == Work::kFused) kernels.fused(problem.args(objective), {});
    if (work == Work::kTwoPasses) kernels.row_stats(problem.args(objective), {});
    if (work == Work::kTwoPasses) kernels.gradient(problem.args(objective), {});
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  if (work != Work::kCopy) {
    run();
    const double error = problem.error(objective);
    if (error > 1) return state.SkipWithError("the gradient differs from the float64 one");
    state.counters["error"] = error * 0x1p-7;
  }
  for ([[maybe_unused]] auto iteration : state) state.SetIterationTime(run());
  state.counters["bytes"] = (work == Work::kTwoPasses ? 3.0 : 2.0) * kRows * kVocab * sizeof(uint16_t);
}

void configure(benchmark::internal::Benchmark* row) {
  row->UseManualTime()->Iterations(2)->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(kernel, fused, Work::kFused, Objective{kVocab})->Apply(configure);
BENCHMARK_CAPTURE(kernel, two_passes, Work::kTwoPasses, Objective{kVocab})->Apply(configure);
BENCHMARK_CAPTURE(kernel, fused_smoothing, Work::kFused, Objective{kVocab, nullptr, 0.1F})->Apply(configure);
BENCHMARK_CAPTURE(kernel, fused_softcap, Work::kFused, Objective{kVocab, nullptr, 0, 0, 30})->Apply(configure);
BENCHMARK_CAPTURE(kernel, copy, Work::kCopy, Objective{})->Apply(configure);

}  // namespace
}  // namespace isoloss::kernels

BENCHMARK_MAIN();
