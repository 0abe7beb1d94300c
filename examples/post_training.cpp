// A classifier with class weights, DPO, GRPO and a router's load-balancing loss. Each trains on the same rows twice:
// as one batch, and as micro-batches of 5, 2 and 1 rows. A line gives the first loss, and the last under each split.

#include <torch/optim/sgd.h>
#include <torch/types.h>

#include <cstdio>
#include <vector>

#include "isoloss/engine/engine.h"
#include "isoloss/engine/experts.h"
#include "isoloss/engine/losses.h"
#include "isoloss/engine/rlhf.h"

namespace {

using namespace isoloss::engine;
using Batches = std::vector<at::Tensor>;  // the numbers of each micro-batch's rows

constexpr int64_t kVocabSize = 6;
constexpr int64_t kRows = 8;
constexpr int64_t kLength = 7;

// The model is a table with the logits for each token. Any LibTorch module can take its place.
struct Data {
  at::Tensor table = at::randn({kVocabSize, kVocabSize});
  at::Tensor tokens = at::randint(kVocabSize, {2, kRows, kLength + 1}, at::kLong);  // two answers in each row
  at::Tensor response = at::arange(kLength) < at::randint(1, kLength + 1, {2, kRows, 1});
  at::Tensor advantages = group_advantages(at::rand({kRows / 4, 4})).flatten();  // of whole groups, before any split

  at::Tensor logits(const at::Tensor& model, int answer, const at::Tensor& rows) const {
    return model.index({tokens[answer].index({rows}).slice(1, 0, -1)});
  }
  at::Tensor next_tokens(int answer, const at::Tensor& rows) const { return tokens[answer].index({rows}).slice(1, 1); }
  at::Tensor mask(int answer, const at::Tensor& rows) const { return response[answer].index({rows}); }

  // The table as it was at the start is the reference policy.
  Answers answers(const at::Tensor& model, int answer, const at::Tensor& rows) const {
    const at::Tensor labels = next_tokens(answer, rows);
    return {token_log_probs(logits(model, answer, rows), labels), token_log_probs(logits(table, answer, rows), labels),
            mask(answer, rows)};
  }

  Window tokens_of(const Batches& batches) const {
    std::vector<int64_t> counts;
    for (const at::Tensor& rows : batches) counts.push_back(mask(0, rows).sum().item<int64_t>());
    return Window::token_mean(counts);
  }
};

// A micro-batch counts by the sum of its targets' class weights.
void classify(Engine& engine, const at::Tensor& model, const Data& data, const Batches& batches) {
  const at::Tensor class_weights = at::linspace(0.1, 3, kVocabSize);
  std::vector<double> sums;
  for (const at::Tensor& rows : batches) sums.push_back(class_weight_sum(data.next_tokens(0, rows), class_weights));
  engine.begin_step(Window::weighted_mean(sums));
  for (const at::Tensor& rows : batches)
    engine.backward(classification_loss(data.logits(model, 0, rows), data.next_tokens(0, rows), class_weights));
}

// It counts by its pairs.
void prefer(Engine& engine, const at::Tensor& model, const Data& data, const Batches& batches) {
  std::vector<int64_t> pairs;
  for (const at::Tensor& rows : batches) pairs.push_back(rows.size(0));
  engine.begin_step(Window::token_mean(pairs));
  for (const at::Tensor& rows : batches)
    engine.backward(dpo_loss(data.answers(model, 0, rows), data.answers(model, 1, rows)));
}

// It counts by its tokens, and under the other normalisers by its answers. All steps use one rollout of the first
// policy.
void reinforce(Engine& engine, const at::Tensor& model, const Data& data, const Batches& batches) {
  engine.begin_step(data.tokens_of(batches));
  for (const at::Tensor& rows : batches) {
    const Answers answers = data.answers(model, 0, rows);
    engine.backward(grpo_loss(answers, answers.reference_log_probs, data.advantages.index({rows})));
  }
}

// A first pass counts the tokens that each expert gets in the whole step.
void balance(Engine& engine, const at::Tensor& model, const Data& data, const Batches& batches) {
  at::Tensor counts = at::zeros({kVocabSize}, at::kLong);
  for (const at::Tensor& rows : batches)
    counts += expert_counts(data.logits(model.detach(), 0, rows), data.mask(0, rows));
  counts = engine.sum_over_ranks(counts);
  engine.begin_step(data.tokens_of(batches));
  for (const at::Tensor& rows : batches)
    engine.backward(load_balancing_loss(data.logits(model, 0, rows), data.mask(0, rows), counts));
}

std::vector<double> train(decltype(&classify) accumulate, const Data& data, at::IntArrayRef sizes) {
  const at::Tensor model = data.table.clone().requires_grad_();
  torch::optim::SGD optimizer({model}, 1.0);
  Engine engine(optimizer);
  std::vector<double> losses(10);
  for (double& loss : losses) {
    accumulate(engine, model, data, at::arange(kRows).split_with_sizes(sizes));
    loss = engine.step().loss;
  }
  return losses;
}

}  // namespace

int main() {
  at::manual_seed(0);
  const Data data;
  for (const auto& [name, accumulate] :
       {std::pair{"classes", &classify}, {"dpo", &prefer}, {"grpo", &reinforce}, {"experts", &balance}}) {
    const std::vector<double> whole = train(accumulate, data, {kRows});
    std::printf("%s %.6f -> %.6f whole, %.6f split\n", name, whole.front(), whole.back(),
                train(accumulate, data, {5, 2, 1}).back());
  }
}
