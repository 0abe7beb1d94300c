#include "isoloss/engine/losses.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "isoloss/engine/experts.h"
#include "isoloss/engine/rlhf.h"
#include "isoloss/reference/cross_entropy.h"
#include "isoloss/reference/rlhf.h"

namespace isoloss::engine {
namespace {

constexpr int kSeeds = 40;

// Random inputs whose values the dtype holds exactly. Odd seeds leave every constant at its default.
struct Draw {
  int seed;
  at::ScalarType dtype;
  bool fp32;
  int64_t rows = 1 + seed % 3;
  int64_t length = 2 + seed * seed % 37;

  at::Tensor reals(at::IntArrayRef shape) const { return at::randn(shape, at::kDouble).to(dtype); }
  at::Tensor reals() const { return reals({rows, length}); }
  at::Tensor near(const at::Tensor& x) const { return x.detach() + 0.3 * reals(); }
  // It has holes. For one seed in eight it is empty.
  at::Tensor mask() const { return at::rand({rows, length}) < (seed % 8 == 0 ? 0 : 0.7); }
  double constant(double standard, double other) const { return seed % 2 == 1 ? standard : other; }
};

at::Tensor exact(const at::Tensor& x) { return x.detach().to(at::kDouble); }
at::Tensor leaf(const at::Tensor& x) { return x.detach().requires_grad_(); }
at::Tensor nan_outside(const at::Tensor& mask, const at::Tensor& x) { return leaf(x.masked_fill(~mask, NAN)); }
at::Tensor mean_over(const at::Tensor& mask, const at::Tensor& x) { return (x * mask).sum() / mask.sum().clamp_min(1); }

// One result of the engine and of the reference, and the inputs that each is differentiated by, if any.
struct Result {
  at::Tensor got, want, input, exact_input;
};
using Results = std::vector<Result>;

Results causal_lm(const Draw& d) {
  const at::Tensor mask = d.mask();
  const at::Tensor labels = at::randint(19, mask.sizes(), at::kLong).masked_fill(~mask, kNoTarget);
  const at::Tensor logits = d.reals({d.rows, d.length, 19});
  const at::Tensor x = nan_outside(mask.roll(-1, 1).unsqueeze(2), logits);
  const at::Tensor y = leaf(exact(logits));
  const int64_t ignored = d.seed % 2 == 1 ? kNoTarget : 19;
  const Loss loss = causal_lm_loss(x, labels.masked_fill(~mask, ignored), {ignored, d.fp32});
  EXPECT_EQ(loss.targets, mask.slice(1, 1).sum().item<int64_t>());
  return {
      {loss.mean, mean_over(mask.slice(1, 1), reference::token_losses(y.slice(1, 0, -1), labels.slice(1, 1))), x, y}};
}

Results log_probs(const Draw& d) {
  const at::Tensor mask = d.mask();
  const at::Tensor labels = at::randint(19, mask.sizes(), at::kLong).masked_fill(~mask, kNoTarget);
  const at::Tensor logits = d.reals({d.rows, d.length, 19});
  const at::Tensor x = nan_outside(mask.unsqueeze(2), logits);
  const at::Tensor y = leaf(exact(logits));
  return {{token_log_probs(x, labels, {.compute_fp32_loss = d.fp32}), reference::token_log_probs(y, labels), x, y}};
}

Results pairwise(const Draw& d) {
  const int64_t pad = d.seed % 2 == 1 ? 0 : 9;
  const int64_t leading = d.seed % 4 / 2;
  const at::Tensor positions = at::arange(d.length);
  // Few distinct tokens, so that pairs share prefixes and some are identical.
  const at::Tensor tokens = 1 + (at::rand({2, d.rows, d.length}) < 0.1).to(at::kLong);
  const at::Tensor ends = at::randint(leading + 1, d.length + 1, {2, d.rows, 1}, at::kLong);
  const at::Tensor ids = tokens.masked_fill((positions >= ends) | (positions < leading), pad);
  const at::Tensor x = leaf(d.reals({2, d.rows, d.length}));
  const at::Tensor y = leaf(exact(x));
  const PairwiseReward got = pairwise_reward_loss(ids[0], ids[1], x[0], x[1], {pad, leading, d.fp32});
  const auto want = reference::pairwise_reward(ids[0], ids[1], y[0], y[1], pad, leading);
  EXPECT_EQ(got.loss.targets, d.rows);
  EXPECT_TRUE(exact(got.chosen_scores).equal(want.chosen_scores));
  EXPECT_TRUE(exact(got.rejected_scores).equal(want.rejected_scores));
  return {{got.loss.mean, want.losses.mean(), x, y}};
}

template <auto kEngine, auto kReference>
Results ppo(const Draw& d) {
  const at::Tensor mask = d.mask();
  const at::Tensor output = d.reals();
  const at::Tensor old = d.near(output);
  const at::Tensor goal = d.reals();
  const at::Tensor x = nan_outside(mask, output);
  const at::Tensor y = leaf(exact(output));
  PpoLossOptions options{.compute_fp32_loss = d.fp32};
  options.clip = d.constant(options.clip, 0.35);
  const Loss loss = kEngine(x, nan_outside(mask, old), nan_outside(mask, goal), mask, options);
  EXPECT_EQ(loss.targets, mask.sum().item<int64_t>());
  return {{loss.mean, mean_over(mask, kReference(y, exact(old), exact(goal), d.constant(0.2, 0.35))), x, y}};
}

Results rewards(const Draw& d) {
  const at::Tensor mask = d.mask();
  const at::Tensor actor = d.reals();
  const at::Tensor frozen = d.near(actor);
  const at::Tensor scores = 4 * d.reals({d.rows});
  PpoRewardOptions options{.compute_fp32_loss = d.fp32};
  options.kl = d.constant(options.kl, 0.7);
  options.score_clip = d.constant(options.score_clip, 2);
  return {{ppo_rewards(nan_outside(mask, actor), nan_outside(mask, frozen), scores, mask, options),
           reference::ppo_rewards(exact(actor), exact(frozen), exact(scores), mask, d.constant(0.1, 0.7),
                                  d.constant(5, 2))}};
}

Results advantages(const Draw& d) {
  const at::Tensor mask = d.mask();
  const at::Tensor reward = d.reals();
  const at::Tensor values = d.reals();
  PpoAdvantageOptions options{.compute_fp32_loss = d.fp32};
  options.gamma = d.constant(options.gamma, 0.9);
  options.lambda = d.constant(options.lambda, 0.6);
  const Advantages got = ppo_advantages(nan_outside(mask, reward), nan_outside(mask, values), mask, options);
  const at::Tensor want =
      reference::ppo_advantages(exact(reward), exact(values), mask, d.constant(1, 0.9), d.constant(0.95, 0.6));
  return {{got.advantages, want}, {got.returns, want + exact(values) * mask}};
}

Results classes(const Draw& d) {
  const at::Tensor mask = d.mask();
  const at::Tensor ids = at::randint(5, mask.sizes(), at::kLong);
  const at::Tensor labels = ids.masked_fill(~mask, kNoTarget);
  const at::Tensor class_weights = at::rand({5}, at::kDouble) * at::arange(5);
  const at::Tensor logits = d.reals({d.rows, d.length, 5});
  const at::Tensor x = nan_outside(mask.unsqueeze(2), logits);
  const at::Tensor y = leaf(exact(logits));
  const at::Tensor weights = class_weights.take(ids) * mask;
  const Loss loss = classification_loss(x, labels, class_weights, {.compute_fp32_loss = d.fp32});
  EXPECT_EQ(loss.targets, mask.sum().item<int64_t>());
  EXPECT_DOUBLE_EQ(loss.divisor(), weights.sum().item<double>());
  EXPECT_EQ(loss.divisor(), class_weight_sum(labels, class_weights));
  return {{loss.mean, (reference::token_losses(y, labels) * weights).sum() / weights.sum().clamp_min(1e-30), x, y}};
}

Results dpo(const Draw& d) {
  const at::Tensor mask = at::stack({d.mask(), d.mask()});
  const at::Tensor output = d.reals(mask.sizes());
  const at::Tensor frozen = d.near(output);
  const at::Tensor x = nan_outside(mask, output);
  const at::Tensor y = leaf(exact(output));
  DpoOptions options{.compute_fp32_loss = d.fp32};
  options.beta = d.constant(options.beta, 0.5);
  const Loss loss = dpo_loss({x[0], nan_outside(mask[0], frozen[0]), mask[0]}, {x[1], frozen[1], mask[1]}, options);
  EXPECT_EQ(loss.targets, d.rows);
  const at::Tensor sums = ((y - exact(frozen)) * mask).sum(2);
  return {{loss.mean, (d.constant(0.1, 0.5) * (sums[1] - sums[0])).exp().log1p().mean(), x, y}};
}

template <Normaliser kNormaliser>
Results grpo(const Draw& d) {
  const at::Tensor mask = d.mask();
  const at::Tensor output = d.reals();
  const at::Tensor old = d.near(output);
  const at::Tensor frozen = d.near(output);
  const at::Tensor goal = d.reals({d.rows});
  const at::Tensor x = nan_outside(mask, output);
  const at::Tensor y = leaf(exact(output));
  GrpoOptions options{.normaliser = kNormaliser, .max_length = 40, .compute_fp32_loss = d.fp32};
  options.clip = d.constant(options.clip, 0.35);
  options.beta = d.constant(options.beta, 0.01);
  const Loss loss = grpo_loss({x, nan_outside(mask, frozen), mask}, nan_outside(mask, old), goal, options);
  EXPECT_EQ(loss.targets, kNormaliser == Normaliser::kToken ? mask.sum().item<int64_t>() : d.rows);
  const at::Tensor apart = exact(frozen) - y;
  const at::Tensor each = reference::ppo_actor_losses(y, exact(old), exact(goal).unsqueeze(1), d.constant(0.2, 0.35)) +
                          d.constant(0.04, 0.01) * (apart.exp() - apart - 1);
  const at::Tensor lengths = kNormaliser == Normaliser::kSequence ? mask.sum(1).clamp_min(1) : at::full({d.rows}, 40);
  const at::Tensor want =
      kNormaliser == Normaliser::kToken ? mean_over(mask, each) : ((each * mask).sum(1) / lengths).mean();
  return {{loss.mean, want, x, y}};
}

// Relative to the largest expected value, or to 1 if that is smaller.
double error(const at::Tensor& got, const at::Tensor& want) {
  EXPECT_EQ(got.sizes(), want.sizes());
  return ((exact(got) - want).abs().max() / want.abs().max().clamp_min(1)).item<double>();
}

double epsilon(at::ScalarType dtype) {
  return dtype == at::kDouble ? 0x1p-52 : dtype == at::kFloat ? 0x1p-23 : dtype == at::kHalf ? 0x1p-10 : 0x1p-7;
}

struct NamedLoss {
  const char* name;
  Results (*run)(const Draw&);
};

class Losses : public testing::TestWithParam<NamedLoss> {
 protected:
  static Results run(const Draw& draw) {
    at::set_num_threads(1);
    at::manual_seed(draw.seed);
    return GetParam().run(draw);
  }
};

TEST_P(Losses, AgreeWithTheReferenceInEveryDtype) {
  for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf}) {
    const at::ScalarType loss_dtype = dtype == at::kDouble ? at::kDouble : at::kFloat;
    const double bound = 8 * epsilon(loss_dtype);
    for (int seed = 0; seed < kSeeds; ++seed) {
      SCOPED_TRACE(c10::str(dtype, ", seed ", seed));
      for (const auto& [got, want, input, exact_input] : run({seed, dtype, true})) {
        ASSERT_EQ(got.scalar_type(), loss_dtype);
        ASSERT_LE(error(got, want), bound);
        ASSERT_EQ(got.requires_grad(), input.defined());
        if (!input.defined()) continue;
        got.sum().backward();
        want.sum().backward();
        // The gradient is rounded to the input's dtype once. 2^-25 is half the distance of fp16 subnormals.
        const at::Tensor size = exact_input.grad().abs();
        const at::Tensor allowed = size * epsilon(dtype) / 2 + bound * size.max() + (dtype == at::kHalf ? 0x1p-25 : 0);
        ASSERT_TRUE(((exact(input.grad()) - exact_input.grad()).abs() <= allowed).all().item<bool>());
      }
    }
  }
}

TEST_P(Losses, LoseDigitsWithoutComputeFp32Loss) {
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    double worst = 0;
    for (int seed = 0; seed < kSeeds; ++seed) {
      for (const Result& result : run({seed, dtype, false})) {
        ASSERT_EQ(result.got.scalar_type(), dtype);
        ASSERT_LE(error(result.got, result.want), 8 * epsilon(dtype));
        worst = std::max(worst, error(result.got, result.want));
      }
    }
    EXPECT_GT(worst, epsilon(dtype) / 8) << dtype;
  }
}

INSTANTIATE_TEST_SUITE_P(Every, Losses,
                         testing::Values(NamedLoss{"causal_lm", causal_lm}, NamedLoss{"log_probs", log_probs},
                                         NamedLoss{"pairwise", pairwise},
                                         NamedLoss{"actor", ppo<ppo_actor_loss, reference::ppo_actor_losses>},
                                         NamedLoss{"critic", ppo<ppo_critic_loss, reference::ppo_critic_losses>},
                                         NamedLoss{"rewards", rewards}, NamedLoss{"advantages", advantages},
                                         NamedLoss{"classes", classes}, NamedLoss{"dpo", dpo},
                                         NamedLoss{"grpo_token", grpo<Normaliser::kToken>},
                                         NamedLoss{"grpo_sequence", grpo<Normaliser::kSequence>},
                                         NamedLoss{"grpo_constant", grpo<Normaliser::kConstant>}),
                         [](const auto& test) { return test.param.name; });

TEST(LossArguments, AnEmptyBatchHasTheLossZero) {
  const at::Tensor x = leaf(at::zeros({0, 3}, at::kDouble));
  const at::Tensor ids = x.to(at::kLong);
  for (const Loss& loss : {pairwise_reward_loss(ids, ids, x, x, {}).loss, ppo_actor_loss(x, x, x, x > 0),
                           dpo_loss({x, x, x > 0}, {x, x, x > 0}), grpo_loss({x, x, x > 0}, x, x.sum(1)),
                           load_balancing_loss(x, x.sum(1) > 0, at::zeros({3}, at::kLong)),
                           classification_loss(x, ids.sum(1), at::ones({3})), ppo_critic_loss(x, x, x, x > 0),
                           causal_lm_loss(x.unsqueeze(2), ids)}) {
    EXPECT_EQ(loss.targets, 0);
    EXPECT_EQ(loss.mean.item<double>(), 0);
    EXPECT_TRUE(loss.mean.requires_grad());
  }
}

TEST(LossArguments, BadOnesAreNamed) {
  const at::Tensor x = at::zeros({1, 3}, at::kDouble);
  const at::Tensor ids = at::tensor({1, 0, 2}, at::kLong).view({1, 3});
  const at::Tensor mask = x == 0;
  const auto says = [](const char* text) { return testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text)); };
  EXPECT_THAT([&] { causal_lm_loss(x, ids); }, says("causal_lm_loss: labels must have the shape [1]"));
  EXPECT_THAT([&] { token_log_probs(x, at::full({1}, 3, at::kLong)); }, says("in [0, 3) or equal -100, but one is 3"));
  EXPECT_THAT([&] { ppo_critic_loss(x.unsqueeze(2), x, x, mask); }, says("shape [1, 3, 1] of values, but got [1, 3]"));
  EXPECT_THAT([&] { ppo_actor_loss(x, x, x, x); }, says("response must be boolean, but got Double"));
  EXPECT_THAT([&] { ppo_actor_loss(x, x, x, mask, {.clip = -1}); }, says("clip must be at least 0, but got -1"));
  EXPECT_THAT([&] { ppo_rewards(x, x, x, mask); }, says("scores must have the shape [1]"));
  EXPECT_THAT([&] { ppo_advantages(x[0], x[0], mask[0]); }, says("rewards must have the shape [B, T], but got [3]"));
  EXPECT_THAT([&] { ppo_advantages(x, x, mask, {.gamma = 2}); }, says("must be in [0, 1], but got 2"));
  EXPECT_THAT([&] { pairwise_reward_loss(ids, ids * 0, x, x, {}); }, says("pair 0 has an empty sequence"));
  EXPECT_THAT([&] { pairwise_reward_loss(ids, ids.clamp_max(1), x, x, {}); }, says("differs only after both ends"));
  const at::Tensor label = at::ones({1}, at::kLong);
  EXPECT_THAT([&] { classification_loss(x, label, at::ones({2})); },
              says("one value for each of 3 classes, but has 2"));
  EXPECT_THAT([&] { class_weight_sum(label, -at::ones({3})); }, says("class_weights must be at least 0, but got -1"));
  EXPECT_THAT([&] { group_advantages(x.t()); }, says("with G > 1, but got [3, 1]"));
  EXPECT_THAT([&] { grpo_loss({x, x, mask}, x, x); }, says("advantages must have the shape [1]"));
  EXPECT_THAT([&] { grpo_loss({x, x, mask}, x, x.sum(1), {.normaliser = Normaliser::kConstant}); },
              says("needs a positive max_length"));
  EXPECT_THAT([&] { expert_counts(x, label > 0, {.top_k = 4}); }, says("top_k must be in [1, 3], but is 4"));
  EXPECT_THAT([&] { load_balancing_loss(x, label > 0, ids[0] * 0); }, says("include this micro-batch's 2 choices"));
}

TEST(PostTraining, KnownValues) {
  const at::Tensor advantages = group_advantages(at::tensor({1.0, 2.0, 3.0, 5.0, 5.0, 5.0}).view({2, 3}), 1);
  EXPECT_TRUE(advantages.equal(at::tensor({-0.5, 0.0, 0.5, 0.0, 0.0, 0.0}).view({2, 3})));

  // With one expert for each token, f is (2/3, 1/3) and P is (7/12, 5/12).
  const at::Tensor logits = at::tensor({3.0, 1.0, 3.0, 1.0, 1.0, 3.0, -1.0, -1.0}).view({4, 2}).log();
  const at::Tensor routed = at::arange(4) < 3;
  const at::Tensor counts = expert_counts(logits, routed, {.top_k = 1});
  EXPECT_TRUE(counts.equal(at::tensor({2, 1}, at::kLong)));
  EXPECT_DOUBLE_EQ(load_balancing_loss(logits, routed, counts, {.top_k = 1}).mean.item<double>(), 19.0 / 18);
}

}  // namespace
}  // namespace isoloss::engine
