#include <gtest/gtest.h>

#include <cmath>

#include "example_batch.h"
#include "isoloss/reference/cross_entropy.h"

namespace isoloss::reference {
namespace {

TEST(Reference, CrossEntropyWorkedOutByHand) {
  // The rows' probabilities are (1, 2, 5) / 8, (1, 1, 1) / 3 and (6, 3, 1) / 10.
  const at::Tensor logits =
      at::tensor({1., 2., 5., 1., 1., 1., 6., 3., 1.}, at::kDouble).log().view({3, 3}).requires_grad_();
  const at::Tensor loss = cross_entropy(logits, at::tensor({1, -100, 2}, at::kLong));
  EXPECT_NEAR(loss.item<double>(), (std::log(4) + std::log(10)) / 2, 1e-15);

  loss.backward();
  const at::Tensor gradient = at::tensor({1. / 8, -6. / 8, 5. / 8, 0., 0., 0., 0.6, 0.3, -0.9}, at::kDouble) / 2;
  EXPECT_LT((logits.grad().flatten() - gradient).abs().max().item<double>(), 1e-15);
}

TEST(Reference, StepWorkedOutByHand) {
  // Without layers, token 0 is embedded as (3, 4), which has the root mean square 5 / sqrt(2). The norm's weights turn
  // that into (0.6, 0.8), and the head into the logits (0.6, 0.8).
  const Model model{.vocab_size = 2, .hidden_size = 2};
  const Weights weights{{"model.embed_tokens.weight", at::tensor({3., 4., 1., 0.}, at::kDouble).view({2, 2})},
                        {"model.norm.weight", at::full({2}, std::sqrt(0.5), at::kDouble)},
                        {"lm_head.weight", at::eye(2, at::kDouble)}};
  const at::Tensor tokens = at::tensor({0, 1}, at::kLong).view({1, 2});
  const Step step = unsplit_step(
      model, weights, {{"input_ids", tokens}, {"labels", tokens}, {"attention_mask", tokens >= 0}}, at::ones({1}));

  EXPECT_NEAR(step.loss, std::log1p(std::exp(-0.2)), 1e-7);
  const double wrong = 1 / (1 + std::exp(0.2));
  const at::Tensor head = at::tensor({0.6, 0.8, -0.6, -0.8}, at::kDouble) * wrong;
  EXPECT_LT((step.gradient.at("lm_head.weight").flatten() - head).abs().max().item<double>(), 1e-7);
}

TEST(Reference, GradientMatchesFiniteDifferences) {
  constexpr double kStep = 1e-6;
  for (const bool tied : {false, true}) {
    const Model model = example_model(tied);
    const Weights weights = initial_weights(model, 1);
    const Step step = unsplit_step(model, weights, example_batch(), example_shares());
    for (const auto& [name, direction] : initial_weights(model, 2)) {
      Weights above = weights;
      Weights below = weights;
      above[name] = weights.at(name) + kStep * direction;
      below[name] = weights.at(name) - kStep * direction;
      const double rise = unsplit_step(model, above, example_batch(), example_shares()).loss -
                          unsplit_step(model, below, example_batch(), example_shares()).loss;
      EXPECT_NEAR(rise / (2 * kStep), (step.gradient.at(name) * direction).sum().item<double>(), 1e-7) << name;
    }
  }
}

TEST(Reference, PaddingChangesNothingWhileTheMaskHidesIt) {
  const Model model = example_model(false);
  const Weights weights = initial_weights(model, 3);
  const at::Tensor padded = example_batch().at("input_ids").slice(0, 2);
  const at::Tensor bare = padded.slice(1, 2);
  const at::Tensor want = forward(model, weights, bare, bare != 0).logits;
  const auto error = [&](const at::Tensor& mask) {
    return (forward(model, weights, padded, mask).logits.slice(1, 2) - want).abs().max().item<double>();
  };
  EXPECT_LT(error(padded != 0), 1e-12);
  EXPECT_GT(error(padded >= 0), 0.1);
}

TEST(Reference, InitialWeightsAreExactInHalfPrecision) {
  for (const auto& [name, weight] : initial_weights(example_model(false), 4)) {
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
      EXPECT_TRUE(weight.equal(weight.to(dtype).to(at::kDouble))) << name;
    }
  }
}

}  // namespace
}  // namespace isoloss::reference
