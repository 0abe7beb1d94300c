// Trains a two-headed model on the lines of a text file, in bf16. One head predicts the next byte, the other the length
// of the next word. Each step has 32 lines, and its losses do not depend on how they are split.
//
//   two_heads LICENSE --accumulation 8 --world-size 4

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <fstream>
#include <string>
#include <vector>

#include "isoloss/engine/comm/in_process.h"
#include "isoloss/engine/engine.h"
#include "isoloss/engine/losses.h"

namespace {

using namespace isoloss::engine;

constexpr int64_t kLinesInAStep = 32;
constexpr int64_t kLineLength = 64;
constexpr int64_t kLongestWord = 15;
constexpr int64_t kWidth = 32;

struct Model : torch::nn::Module {
  torch::nn::Embedding embed = register_module("embed", torch::nn::Embedding(256, kWidth));
  torch::nn::Linear mix = register_module("mix", torch::nn::Linear(2 * kWidth, kWidth));
  torch::nn::Linear byte_head = register_module("byte_head", torch::nn::Linear(kWidth, 256));
  torch::nn::Linear word_head = register_module("word_head", torch::nn::Linear(kWidth, kLongestWord + 1));

  std::pair<at::Tensor, at::Tensor> forward(const at::Tensor& bytes) {
    const at::Tensor current = embed(bytes);
    const at::Tensor previous = at::constant_pad_nd(current, {0, 0, 1, -1});
    const at::Tensor hidden = mix(at::cat({previous, current}, 2)).tanh();
    return {byte_head(hidden), word_head(hidden)};
  }
};

// [lines, 2, kLineLength]: the labels of both heads. The second has a target only where a word begins.
at::Tensor read_labels(const std::string& path) {
  std::vector<at::Tensor> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    line.erase(0, line.find_first_not_of(' '));
    if (line.empty()) continue;
    auto labels = lines.emplace_back(at::full({2, kLineLength}, kNoTarget, at::kLong)).accessor<int64_t, 2>();
    for (int64_t i = 0; i < std::min(std::ssize(line), kLineLength); ++i) {
      labels[0][i] = static_cast<unsigned char>(line[i]);
      const auto word_end = static_cast<int64_t>(std::min(line.find(' ', i), line.size()));
      if (i > 0 && line[i - 1] == ' ') labels[1][i] = std::min(word_end - i, kLongestWord);
    }
  }
  TORCH_CHECK_VALUE(!lines.empty(), path, " must hold some text, but has none");
  return at::stack(lines);
}

void train(Model& model, const at::Tensor& text, int steps, int accumulation,
           const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  torch::optim::AdamW optimizer(model.parameters(), 1e-2);
  Engine engine(optimizer, {.group = group, .max_grad_norm = 1.0});
  for (int step = 0; step < steps; ++step) {
    const at::Tensor lines = text.index_select(0, (at::arange(kLinesInAStep) + step * kLinesInAStep) % text.size(0));
    const auto batches = lines.tensor_split(group->getSize())[group->getRank()].tensor_split(accumulation);

    std::vector<int64_t> byte_counts;
    std::vector<int64_t> word_counts;
    for (const at::Tensor& batch : batches) {
      byte_counts.push_back(causal_lm_targets(batch.select(1, 0)));
      word_counts.push_back(causal_lm_targets(batch.select(1, 1)));
    }
    engine.begin_step(Window({Term::token_mean("byte", 1, byte_counts), Term::token_mean("word", 0.5, word_counts)}));
    for (const at::Tensor& batch : batches) {
      const auto [byte_logits, word_logits] = engine.forward(model, batch.select(1, 0).clamp_min(0));
      engine.backward(Losses{{"byte", causal_lm_loss(byte_logits, batch.select(1, 0))},
                             {"word", causal_lm_loss(word_logits, batch.select(1, 1))}});
    }
    const StepResult result = engine.step();
    if (group->getRank() > 0) continue;
    std::printf("step %3d  loss %.7f  byte %.7f  word %.7f\n", step + 1, result.loss, result.terms.at("byte").value,
                result.terms.at("word").value);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  std::string path;
  int steps = 100;
  int accumulation = 1;
  int world_size = 1;
  bool fp32 = false;
  CLI::App app("Trains a two-headed model on a text file.");
  app.add_option("text", path)->required()->check(CLI::ExistingFile);
  app.add_option("--steps", steps)->check(CLI::PositiveNumber);
  app.add_option("--accumulation", accumulation)->check(CLI::PositiveNumber);
  app.add_option("--world-size", world_size)->check(CLI::PositiveNumber);
  app.add_flag("--fp32", fp32, "Train in fp32, not in bf16");
  CLI11_PARSE(app, argc, argv);

  const at::Tensor text = read_labels(path);
  // Made here because threads would race for the random numbers. The engine gives every rank the weights of rank 0.
  at::manual_seed(0);
  std::vector<Model> replicas(world_size);
  for (Model& model : replicas) model.to(fp32 ? at::kFloat : at::kBFloat16);
  run_in_process(world_size,
                 [&](const auto& group) { train(replicas[group->getRank()], text, steps, accumulation, group); });
} catch (const c10::Error& error) {
  std::fprintf(stderr, "%s\n", error.what_without_backtrace());
  return 1;
}
