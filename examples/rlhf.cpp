// One reward-model step and one PPO step, on bf16 models with fp32 losses. Each loss is printed before and after.

#include "isoloss/engine/rlhf.h"

#include <torch/optim/sgd.h>
#include <torch/types.h>

#include <cstdio>
#include <vector>

#include "isoloss/engine/engine.h"
#include "isoloss/engine/losses.h"

namespace {

using namespace isoloss::engine;

constexpr int64_t kVocabSize = 16;
constexpr int64_t kPad = 0;
constexpr int64_t kRows = 64;
constexpr int64_t kLength = 8;
constexpr int64_t kPromptLength = 2;

// The smallest model there is: a table with the output for each token. Any LibTorch module can take its place.
struct Table {
  explicit Table(at::IntArrayRef shape) : weight((0.1 * at::randn(shape)).to(at::kBFloat16).requires_grad_()) {}
  at::Tensor operator()(const at::Tensor& tokens) const { return weight.index({tokens}); }

  at::Tensor weight;
};

at::Tensor random_tokens(int64_t low, int64_t high, int64_t length) {
  return at::randint(low, high, {kRows, length}, at::kLong);
}

// High tokens are preferred to low ones.
void reward_step(const Table& reward_model) {
  const at::Tensor prompt = random_tokens(1, kVocabSize, kPromptLength);
  const at::Tensor chosen = at::cat({prompt, random_tokens(kVocabSize / 2, kVocabSize, kLength - kPromptLength)}, 1);
  const at::Tensor rejected = at::cat({prompt, random_tokens(1, kVocabSize / 2, kLength - kPromptLength)}, 1);
  rejected.select(1, -1).fill_(kPad);
  const auto loss = [&] {
    return pairwise_reward_loss(chosen, rejected, reward_model(chosen), reward_model(rejected), {.pad_token = kPad})
        .loss;
  };

  torch::optim::SGD optimizer({reward_model.weight}, 5.0);
  Engine engine(optimizer);
  engine.begin_step(Window::token_mean({kRows}));
  engine.backward(loss());
  const double before = engine.step().loss;
  std::printf("reward %.6f -> %.6f\n", before, loss().mean.item<double>());
}

// Position t holds a token and the action that followed it, which counts once the prompt is over.
struct Experience {
  at::Tensor tokens, actions, response, log_probs, values;
  Advantages estimates;
};

Experience roll_out(const Table& actor, const Table& critic, const Table& frozen, const Table& reward_model) {
  const at::NoGradGuard no_grad;
  at::Tensor text = random_tokens(1, kVocabSize, kPromptLength);
  while (text.size(1) < kLength) {
    text = at::cat({text, actor(text.select(1, -1)).softmax(1, at::kFloat).multinomial(1)}, 1);
  }
  Experience e{.tokens = text.slice(1, 0, -1), .actions = text.slice(1, 1)};
  e.response = (at::arange(1, kLength) >= kPromptLength).expand_as(e.tokens);
  e.log_probs = token_log_probs(actor(e.tokens), e.actions);
  e.values = critic(e.tokens);
  const at::Tensor scores = reward_model(text.select(1, -1));
  const at::Tensor rewards = ppo_rewards(e.log_probs, token_log_probs(frozen(e.tokens), e.actions), scores, e.response);
  e.estimates = ppo_advantages(rewards, e.values, e.response);
  return e;
}

void ppo_step(const Table& reward_model) {
  const Table actor({kVocabSize, kVocabSize});
  const Table critic(kVocabSize);
  Table frozen = actor;
  frozen.weight = actor.weight.detach().clone();
  const Experience e = roll_out(actor, critic, frozen, reward_model);
  const auto losses = [&] {
    const at::Tensor log_probs = token_log_probs(actor(e.tokens), e.actions);
    return Losses{{"actor", ppo_actor_loss(log_probs, e.log_probs, e.estimates.advantages, e.response)},
                  {"critic", ppo_critic_loss(critic(e.tokens), e.values, e.estimates.returns, e.response)}};
  };

  torch::optim::SGD optimizer({actor.weight, critic.weight}, 5.0);
  Engine engine(optimizer);
  const auto targets = e.response.sum().item<int64_t>();
  engine.begin_step(Window({Term::token_mean("actor", 1, {targets}), Term::token_mean("critic", 0.5, {targets})}));
  engine.backward(losses());
  const StepResult before = engine.step();
  for (const auto& [name, after] : losses()) {
    std::printf("%s %.6f -> %.6f\n", name.c_str(), before.terms.at(name).value, after.mean.item<double>());
  }
}

}  // namespace

int main() {
  at::manual_seed(0);
  const Table reward_model(kVocabSize);
  reward_step(reward_model);
  ppo_step(reward_model);
}
