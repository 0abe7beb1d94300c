// One engine step over NCCL on every GPU of this machine, without Python, checked against the unsplit step in float64.
//
//   multi_gpu cuda [RANKS]    one thread and one GPU for each rank
//   multi_gpu cpu RANKS       the same step over the in-process group
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <torch/optim/sgd.h>

#include <cmath>
#include <exception>
#include <future>
#include <iostream>
#include <string>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <vector>

#include "isoloss/engine/comm/in_process.h"
#include "isoloss/engine/engine.h"
#ifdef ISOLOSS_HAS_NCCL
#include "isoloss/engine/comm/nccl.h"
#endif

namespace {

using namespace isoloss::engine;

constexpr int64_t kVocab = 101;
constexpr int64_t kMicroBatches = 2;

// The model is a table with a row of logits for each token. Each micro-batch has another number of targets.
void step(const c10::intrusive_ptr<c10d::ProcessGroup>& group, at::Device device) {
  const at::Generator random = at::detail::createCPUGenerator(1);
  const at::Tensor start = at::randn({kVocab, kVocab}, random);
  const int64_t batches = kMicroBatches * group->getSize();
  const at::Tensor tokens = at::randint(kVocab, {batches, batches + 1}, random, at::kLong);
  const at::Tensor labels = tokens.masked_fill(at::ones(tokens.sizes(), at::kBool).triu(2), kNoTarget);

  const at::Tensor exact = start.to(at::kDouble).requires_grad_();
  const at::Tensor loss =
      at::cross_entropy_loss(at::embedding(exact, tokens.slice(1, 0, -1)).flatten(0, 1), labels.slice(1, 1).flatten());
  loss.backward();

  const at::Tensor table = start.to(device, at::kFloat, false, true).requires_grad_();
  torch::optim::SGD optimizer({table}, 1);
  Engine engine(optimizer, {.group = group});
  const int64_t first = kMicroBatches * group->getRank();
  engine.begin_step(Window::token_mean({causal_lm_targets(labels[first]), causal_lm_targets(labels[first + 1])}));
  for (int64_t batch = first; batch < first + kMicroBatches; ++batch) {
    engine.backward(causal_lm_loss(at::embedding(table, tokens[batch].to(device)), labels[batch].to(device)));
  }
  const double reported = engine.step().loss;
  const auto error = (table.cpu() - (exact - exact.grad())).abs().max().item<double>();
  TORCH_CHECK(std::abs(reported - loss.item<double>()) < 1e-5 && error < 1e-6, "rank ", group->getRank(),
              " reports the loss ", reported, " for ", loss.item<double>(), ", and its weights are off by ", error);
}

void run_on_gpus([[maybe_unused]] int ranks) {
#ifdef ISOLOSS_HAS_NCCL
  const int gpus = static_cast<unsigned char>(at::detail::getCUDAHooks().deviceCount());
  TORCH_CHECK(gpus > 0, "this machine has no GPU");
  TORCH_CHECK(ranks <= gpus, ranks, " ranks need as many GPUs, but this machine has ", gpus);
  if (ranks == 0) ranks = gpus;
  const c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  std::vector<std::future<void>> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.push_back(std::async(std::launch::async, [=] {
      const auto group = nccl_group(store, rank, ranks, rank);
      step(group, {at::kCUDA, static_cast<c10::DeviceIndex>(rank)});
      group->shutdown();
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
#else
  TORCH_CHECK(false, "this build has no NCCL: it needs the CUDA toolkit and a CUDA build of torch");
#endif
}

}  // namespace

int main(int argc, char** argv) {
  const std::string device = argc > 1 ? argv[1] : "";
  const std::string count = argc > 2 ? argv[2] : "0";
  if ((device != "cpu" && device != "cuda") || count.empty() || count.size() > 3 ||
      count.find_first_not_of("0123456789") != std::string::npos) {
    std::cerr << "usage: multi_gpu cuda [RANKS] | multi_gpu cpu RANKS\n";
    return 2;
  }
  try {
    if (device == "cuda") run_on_gpus(std::stoi(count));
    if (device == "cpu") run_in_process(std::stoi(count), [](const auto& group) { step(group, at::kCPU); });
  } catch (const c10::Error& error) {
    std::cerr << "multi_gpu: " << error.what_without_backtrace() << '\n';
    return 1;
  }
  std::cout << "the step matches the unsplit one\n";
}
