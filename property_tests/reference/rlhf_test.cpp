#include "isoloss/reference/rlhf.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <vector>

namespace isoloss::reference {
namespace {

at::Tensor reals(const std::vector<double>& values) { return at::tensor(values, at::kDouble); }
at::Tensor ids(const std::vector<int64_t>& values) { return at::tensor(values, at::kLong); }

double distance(const at::Tensor& got, const std::vector<double>& want) {
  return (got.flatten() - reals(want)).abs().max().item<double>();
}

TEST(ReferenceRlhf, TokenLogProbsWorkedOutByHand) {
  const at::Tensor logits = reals({1, 2, 5, 1, 1, 1, 6, 3, 1}).log().view({3, 3});
  EXPECT_LT(distance(token_log_probs(logits, ids({1, -100, 2})), {std::log(0.25), 0, std::log(0.1)}), 1e-14);
}

TEST(ReferenceRlhf, PairwiseRewardWorkedOutByHand) {
  // The first pair's span is positions 1 and 2. The second pair is identical, so its span is position 3.
  const at::Tensor chosen_ids = ids({5, 6, 7, 0, 5, 6, 0, 0}).view({2, 4});
  const at::Tensor rejected_ids = ids({5, 8, 0, 0, 5, 6, 0, 0}).view({2, 4});
  // A margin of log(k) has the loss log(1 + 1 / k).
  const at::Tensor chosen = reals({9, 6, 2, 9, 9, 5, 9, 4}).log().view({2, 4});
  const at::Tensor rejected = reals({1, 2, 2, 1, 1, 7, 1, 1}).log().view({2, 4});
  const PairwiseReward got = pairwise_reward(chosen_ids, rejected_ids, chosen, rejected, 0);
  EXPECT_LT(distance(got.losses, {(std::log(4. / 3) + std::log(2)) / 2, std::log(5. / 4)}), 1e-14);
  EXPECT_LT(distance(got.chosen_scores.exp(), {2, 5}), 1e-14);
  EXPECT_LT(distance(got.rejected_scores.exp(), {2, 7}), 1e-14);
}

TEST(ReferenceRlhf, ALeadingPadEndsNoSequence) {
  const PairwiseReward got = pairwise_reward(ids({0, 6, 7}).view({1, 3}), ids({0, 6, 0}).view({1, 3}),
                                             reals({1, 2, 3}).view({1, 3}), reals({4, 5, 3}).view({1, 3}), 0, 1);
  EXPECT_LT(distance(at::cat({got.losses, got.chosen_scores, got.rejected_scores}), {std::log(2), 3, 5}), 1e-14);
}

TEST(ReferenceRlhf, PpoLossesWorkedOutByHand) {
  // Clipping binds only where it makes the loss worse.
  const at::Tensor ratios = reals({1.1, 2, 2, 0.5, 0.5});
  EXPECT_LT(distance(ppo_actor_losses(ratios.log() - 1, reals({-1, -1, -1, -1, -1}), reals({2, 1, -1, 1, -1})),
                     {-2.2, -1.2, 2, -0.5, 0.8}),
            1e-14);
  EXPECT_LT(distance(ppo_critic_losses(reals({1.1, 2, 2, 0}), reals({1, 1, 1, 1}), reals({0.1, 2.2, 0, -1.2})),
                     {0.5, 0.5, 2, 2}),
            1e-14);
}

TEST(ReferenceRlhf, RewardsAndAdvantagesWorkedOutByHand) {
  const at::Tensor response = ids({0, 1, 0, 1, 0}).view({1, 5}) == 1;
  const at::Tensor rewards = ppo_rewards(reals({-9, -1, -9, -4, -9}).view({1, 5}),
                                         reals({-1, -3, -1, -1, -1}).view({1, 5}), reals({7}), response);
  EXPECT_LT(distance(rewards, {0, -0.2, 0, 0.3 + 5, 0}), 1e-14);
  const at::Tensor values = reals({9, 1, 9, 2, 9}).view({1, 5});
  EXPECT_LT(distance(ppo_advantages(rewards, values, response), {0, -0.2 + 2 - 1 + 0.95 * 3.3, 0, 3.3, 0}), 1e-14);
  EXPECT_LT(distance(ppo_advantages(rewards, values, response, 0.5, 0.2), {0, -0.2 + 1 - 1 + 0.33, 0, 3.3, 0}), 1e-14);
}

TEST(ReferenceRlhf, GradientsAgreeWithFiniteDifferences) {
  at::manual_seed(1);
  const at::Tensor point = at::randn({3, 4}, at::kDouble);
  const at::Tensor old = point + 0.3 * at::randn_like(point);
  const at::Tensor goal = at::randn_like(point);
  const at::Tensor chosen = ids({5, 6, 7, 0, 5, 6, 0, 0, 1, 2, 3, 4}).view({3, 4});
  const at::Tensor rejected = ids({5, 8, 0, 0, 5, 6, 0, 0, 2, 2, 3, 4}).view({3, 4});
  const std::vector<std::function<at::Tensor(const at::Tensor&)>> losses{
      [&](const at::Tensor& x) { return token_log_probs(x, ids({1, -100, 3})); },
      [&](const at::Tensor& x) { return pairwise_reward(chosen, rejected, x, old, 0).losses; },
      [&](const at::Tensor& x) { return pairwise_reward(chosen, rejected, old, x, 0).losses; },
      [&](const at::Tensor& x) { return ppo_actor_losses(x, old, goal); },
      [&](const at::Tensor& x) { return ppo_critic_losses(x, old, goal); }};
  for (const auto& loss : losses) {
    const at::Tensor x = point.clone().requires_grad_();
    loss(x).sum().backward();
    std::vector<double> slopes;
    for (const at::Tensor& nudge : (1e-6 * at::eye(12, at::kDouble)).view({12, 3, 4}).unbind()) {
      slopes.push_back((loss(point + nudge) - loss(point - nudge)).sum().item<double>() / 2e-6);
    }
    EXPECT_LT(distance(x.grad(), slopes), 1e-8) << "loss " << &loss - losses.data();
  }
}

}  // namespace
}  // namespace isoloss::reference
