#include "isoloss/kernels/torch/rlhf.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <gmock/gmock.h>

#include <cmath>

#include "flavours.h"
#include "isoloss/reference/rlhf.h"
#include "loss_problem.h"

namespace isoloss::ops {
namespace {

class Rlhf : public Flavoured {};

at::ScalarType any_dtype() { return *rc::gen::element(at::kFloat, at::kBFloat16, at::kHalf); }

int any_length() {
  return *rc::gen::weightedOneOf<int>({{4, range(1, 40)}, {3, range(40, 600)}, {1, range(600, 5000)}});
}

void assert_loss(const at::Tensor& loss, const at::Tensor& expected) {
  RC_ASSERT(loss.scalar_type() == at::kFloat && loss.dim() == 0);
  RC_ASSERT(std::abs(loss.item<double>() - expected.item<double>()) <=
            1e-6 * std::max(1.0, std::abs(expected.item<double>())));
}

at::Tensor is_near(const at::Tensor& gradient, const at::Tensor& exact) {
  return (gradient - exact).abs() <= last_place(exact, gradient.scalar_type()) + 2e-6 * exact.abs();
}

TEST_P(Rlhf, PpoLossesAgreeWithTheReference) {
  EXPECT_TRUE(rc::check([] {
    const at::Generator random = at::detail::createCPUGenerator(*range(0, 1 << 30));
    const std::vector<int64_t> shape{*range(1, 4), any_length()};
    const at::Tensor response = at::rand(shape, random) < *rc::gen::element(0.7, 1.0, 0.0);
    const auto draw = [&] { return (at::randn(shape, random) * 0.3).to(any_dtype()); };
    const at::Tensor inputs[] = {draw(), draw(), draw()};
    const bool actor = *rc::gen::arbitrary<bool>();
    const double upstream = *rc::gen::element(1.0, -3.0, 1024.0);

    const at::Tensor exact = inputs[0].to(at::kDouble).requires_grad_();
    const auto reference_losses = actor ? reference::ppo_actor_losses : reference::ppo_critic_losses;
    const auto gradient_at = [&](double clip, at::Tensor* loss) {
      *loss = (reference_losses(exact, inputs[1].to(at::kDouble), inputs[2].to(at::kDouble), clip) * response).sum() /
              response.sum().clamp_min(1);
      exact.mutable_grad().reset();
      (*loss * upstream).backward();
      return exact.grad();
    };
    // The gradient jumps at the clip, and within fp32's rounding of it either side is right.
    at::Tensor expected;
    const at::Tensor below = gradient_at(0.2 - 1e-6, &expected);
    const at::Tensor above = gradient_at(0.2 + 1e-6, &expected);
    gradient_at(0.2, &expected);

    for (const at::Tensor& input : inputs) input.masked_fill_(~response, NAN);
    const at::Tensor loss =
        (actor ? ppo_actor_loss : ppo_critic_loss)(inputs[0].requires_grad_(), inputs[1], inputs[2], response, 0.2);
    (loss * upstream).backward();
    assert_loss(loss, expected);
    RC_ASSERT((is_near(inputs[0].grad(), below) | is_near(inputs[0].grad(), above)).all().item<bool>());
  }));
}

TEST_P(Rlhf, NanInTheResponseReachesTheLoss) {
  for (const auto loss : {ppo_actor_loss, ppo_critic_loss}) {
    for (int spoilt = 0; spoilt < 3; ++spoilt) {
      const at::Tensor inputs = at::ones({3, 1});
      inputs[spoilt].fill_(NAN);
      EXPECT_TRUE(loss(inputs[0], inputs[1], inputs[2], at::ones({1}, at::kBool), 0.2).isnan().item<bool>()) << spoilt;
    }
  }
}

TEST_P(Rlhf, ThePairwiseLossAgreesWithTheReference) {
  EXPECT_TRUE(rc::check([] {
    const at::Generator random = at::detail::createCPUGenerator(*range(0, 1 << 30));
    const int leading_pads = *range(0, 3);
    const int length = any_length() + leading_pads;
    const int pairs = *range(1, 4);
    const at::Tensor ids = at::randint(1, 50, {2, pairs, length}, random, at::kLong);
    for (int pair = 0; pair < pairs; ++pair) {
      const int shared = *range(leading_pads, length + 1);
      ids[1][pair].slice(0, 0, shared).copy_(ids[0][pair].slice(0, 0, shared));
      for (int side = 0; side < 2; ++side) ids[side][pair].slice(0, *range(leading_pads + 1, length + 1)).zero_();
    }
    ids.slice(2, 0, leading_pads).zero_();
    const auto draw = [&] { return (at::randn({pairs, length}, random) * *rc::gen::element(1, 8)).to(any_dtype()); };
    const at::Tensor rewards[] = {draw(), draw()};
    const at::Tensor exact[] = {rewards[0].to(at::kDouble).requires_grad_(),
                                rewards[1].to(at::kDouble).requires_grad_()};

    const auto expected = reference::pairwise_reward(ids[0], ids[1], exact[0], exact[1], 0, leading_pads);
    const auto got =
        pairwise_reward_loss(ids[0], ids[1], rewards[0].requires_grad_(), rewards[1].requires_grad_(), 0, leading_pads);
    (expected.losses.mean() * 512).backward();
    (got.loss * 512).backward();
    assert_loss(got.loss, expected.losses.mean());
    RC_ASSERT(got.chosen_scores.to(at::kDouble).equal(expected.chosen_scores));
    RC_ASSERT(got.rejected_scores.to(at::kDouble).equal(expected.rejected_scores));
    for (int side = 0; side < 2; ++side) {
      const at::Tensor error = (rewards[side].grad() - exact[side].grad()).abs();
      RC_ASSERT((is_near(rewards[side].grad(), exact[side].grad()) | (error < 1e-7)).all().item<bool>());
    }
  }));
}

TEST_P(Rlhf, APairWithNothingToCompareIsRefused) {
  const at::Tensor ids = at::tensor({1, 2, 0, 0}, at::kLong).view({2, 2});
  EXPECT_THAT([&] { pairwise_reward_loss(ids, ids, at::ones({2, 2}), at::ones({2, 2}), 0); },
              testing::ThrowsMessage<std::exception>(testing::HasSubstr("but pair 1 has")));
}

ISOLOSS_FOR_EVERY_FLAVOUR(Rlhf, at::kFloat);

}  // namespace
}  // namespace isoloss::ops
