// Loss plus gradient, beside LibTorch's upcast and cross_entropy. Each iteration runs both in turn, so that a change in
// the machine's load moves both alike. `Time` is ours, and `speedup` is LibTorch's time over it.
#include "isoloss/kernels/torch/cross_entropy.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <benchmark/benchmark.h>

#include <chrono>
#include <cmath>
#include <string>

#include "isoloss/kernels/cpu/cross_entropy.h"
#include "isoloss/reference/cross_entropy.h"

namespace isoloss::ops {
namespace {

constexpr int64_t kRows = 2048;
constexpr int64_t kVocab = 32000;

using Contender = LossAndGradient (*)(const at::Tensor& logits, const at::Tensor& labels);

LossAndGradient libtorch(const at::Tensor& logits, const at::Tensor& labels) {
  const at::Tensor leaf = logits.detach().requires_grad_();
  const at::Tensor loss = at::cross_entropy_loss(leaf.to(at::kFloat), labels);
  loss.backward();
  return {loss.detach(), leaf.grad()};
}

LossAndGradient with_autograd(const at::Tensor& logits, const at::Tensor& labels) {
  const at::Tensor leaf = logits.detach().requires_grad_();
  const at::Tensor loss = cross_entropy(leaf, labels);
  loss.backward();
  return {loss.detach(), leaf.grad()};
}

LossAndGradient in_one_pass(const at::Tensor& logits, const at::Tensor& labels) {
  return cross_entropy_and_grad(logits, labels);
}

// Against float64, a few rows at a time to save memory. A bf16 gradient may be off by one unit in its last place.
bool is_right(const LossAndGradient& result, const at::Tensor& logits, const at::Tensor& labels) {
  constexpr int64_t kChunk = 32;
  double loss = 0;
  for (int64_t row = 0; row < kRows; row += kChunk) {
    const at::Tensor exact = logits.narrow(0, row, kChunk).to(at::kDouble).requires_grad_();
    const at::Tensor share = reference::token_losses(exact, labels.narrow(0, row, kChunk)).sum() / kRows;
    share.backward();
    loss += share.item<double>();
    if (!result.gradient.narrow(0, row, kChunk).to(at::kDouble).allclose(exact.grad(), 0x1p-7, 0)) return false;
  }
  return std::abs(result.loss.item<double>() - loss) <= 1e-6 * loss;
}

double seconds(Contender contender, const at::Tensor& logits, const at::Tensor& labels) {
  const auto start = std::chrono::steady_clock::now();
  contender(logits, labels);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

bool any_wrong = false;

void cross_entropy_2048x32000_bf16(benchmark::State& state, Contender ours) {
  at::manual_seed(1);
  const at::Tensor logits = at::randn({kRows, kVocab}).mul_(2).to(at::kBFloat16);
  const at::Tensor labels = at::randint(kVocab, {kRows}, at::kLong);
  if (!is_right(ours(logits, labels), logits, labels)) {
    any_wrong = true;
    return state.SkipWithError("the result differs from the float64 reference");
  }
  libtorch(logits, labels);  // The check has warmed ours up.
  double our_total = 0;
  double libtorch_total = 0;
  for ([[maybe_unused]] auto iteration : state) {
    libtorch_total += seconds(libtorch, logits, labels);
    const double elapsed = seconds(ours, logits, labels);
    state.SetIterationTime(elapsed);
    our_total += elapsed;
  }
  state.counters["libtorch_ms"] = benchmark::Counter(1e3 * libtorch_total, benchmark::Counter::kAvgIterations);
  state.counters["speedup"] = libtorch_total / our_total;
}

void configure(benchmark::internal::Benchmark* row) {
  row->UseManualTime()->Iterations(10)->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(cross_entropy_2048x32000_bf16, autograd, with_autograd)->Apply(configure);
BENCHMARK_CAPTURE(cross_entropy_2048x32000_bf16, one_pass, in_one_pass)->Apply(configure);

}  // namespace
}  // namespace isoloss::ops

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::AddCustomContext("instruction_set", isoloss::kernels::cpu::instruction_set());
  benchmark::AddCustomContext("threads", std::to_string(at::get_num_threads()));
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return isoloss::ops::any_wrong ? 1 : 0;
}
