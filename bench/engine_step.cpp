// One engine step beside a hand-written LibTorch loop that makes the same update. Each iteration runs both, first one
// and then the other in turn, so that a change in the machine's load moves both alike. `Time` is the engine's, and
// `ratio` is the median of its time over the loop's.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <benchmark/benchmark.h>
#include <torch/optim/adamw.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <string>
#include <vector>

#include "isoloss/engine/engine.h"

namespace isoloss::engine {
namespace {

constexpr int64_t kVocab = 2048;
constexpr int64_t kWidth = 512;
constexpr int kLayers = 8;  // 4.2 million parameters, with the embedding and the head
constexpr int64_t kTokens = 128;

using Parameters = std::vector<at::Tensor>;

Parameters random_parameters() {
  at::manual_seed(1);
  Parameters parameters{at::randn({kVocab, kWidth})};
  for (int i = 0; i < kLayers; ++i) parameters.push_back(at::randn({kWidth, kWidth}) / std::sqrt(kWidth));
  parameters.push_back(at::randn({kVocab, kWidth}) / kWidth);
  for (const at::Tensor& parameter : parameters) parameter.requires_grad_();
  return parameters;
}

// Both sides use LibTorch's loss, so that the fused kernel cannot hide what the engine costs.
at::Tensor mean_loss(const Parameters& parameters, const at::Tensor& tokens) {
  at::Tensor hidden = at::embedding(parameters.front(), tokens.slice(0, 0, -1));
  for (int i = 1; i <= kLayers; ++i) hidden = hidden + at::linear(hidden, parameters[i]).tanh();
  return at::cross_entropy_loss(at::linear(hidden, parameters.back()), tokens.slice(0, 1));
}

template <typename Step>
double seconds(const Step& step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

bool any_wrong = false;

void engine_step_4m_fp32(benchmark::State& state) {
  const int64_t length = state.range(0);
  const Parameters ours = random_parameters();
  const Parameters theirs = random_parameters();
  const std::vector<at::Tensor> window = at::randint(kVocab, {length, kTokens + 1}, at::kLong).unbind();
  torch::optim::AdamW our_optimizer(ours, 1e-5);
  torch::optim::AdamW their_optimizer(theirs, 1e-5);
  Engine engine(our_optimizer);

  const auto engine_step = [&] {
    engine.begin_step(Window::token_mean(std::vector(length, kTokens)));
    for (const at::Tensor& tokens : window) engine.backward(mean_loss(ours, tokens));
    return engine.step().loss;
  };
  const auto loop_step = [&] {
    their_optimizer.zero_grad();
    double loss = 0;
    for (const at::Tensor& tokens : window) {
      const at::Tensor share = mean_loss(theirs, tokens) / length;
      share.backward();
      loss += share.item<double>();
    }
    their_optimizer.step();
    return loss;
  };

  // The window's length is a power of two, so both sides round alike.
  for (int step = 0; step < 2; ++step) {
    if (std::abs(engine_step() - loop_step()) < 1e-6 && std::ranges::equal(ours, theirs, &at::Tensor::equal)) continue;
    any_wrong = true;
    return state.SkipWithError("the engine's loss or update differs from the loop's");
  }

  std::vector<double> ratios;
  double loop_total = 0;
  for ([[maybe_unused]] auto iteration : state) {
    const bool loop_first = ratios.size() % 2 == 0;
    double loop = loop_first ? seconds(loop_step) : 0;
    const double elapsed = seconds(engine_step);
    if (!loop_first) loop = seconds(loop_step);
    state.SetIterationTime(elapsed);
    ratios.push_back(elapsed / loop);
    loop_total += loop;
  }
  std::ranges::sort(ratios);
  state.counters["loop_ms"] = benchmark::Counter(1e3 * loop_total, benchmark::Counter::kAvgIterations);
  state.counters["ratio"] = ratios[ratios.size() / 2];
}

BENCHMARK(engine_step_4m_fp32)
    ->ArgName("window")
    ->Arg(1)
    ->Arg(4)
    ->UseManualTime()
    ->Iterations(41)
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace isoloss::engine

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::AddCustomContext("threads", std::to_string(at::get_num_threads()));
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return isoloss::engine::any_wrong ? 1 : 0;
}
