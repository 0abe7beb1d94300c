#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cmath>

#include "flavours.h"
#include "isoloss/kernels/torch/linear_log_probs.h"
#include "isoloss/reference/rlhf.h"
#include "loss_problem.h"

namespace isoloss::ops {
namespace {

class Policy : public Flavoured {};

bool within(const at::Tensor& got, const at::Tensor& exact, const at::Tensor& bound) {
  return got.sizes().equals(exact.sizes()) && ((got - exact).abs() <= bound).all().item<bool>();
}

TEST_P(Policy, AgreesWithTheReferenceInAnyChunks) {
  EXPECT_TRUE(rc::check([&] {
    const int64_t rows = *range(0, 7);
    const int64_t vocab = *rc::gen::oneOf(range(1, 70), range(70, 9002));
    const double temperature = *rc::gen::element(1.0, 0.05, 0.7, 30.0);
    const Chunking chunking{*range(0, 5), *rc::gen::element(at::kFloat, dtype())};
    const at::Generator random = at::detail::createCPUGenerator(*range(0, 1 << 30));
    // Small multiples of 1/4, so that the logits are exact in every dtype and only the gradients are rounded.
    const auto draw = [&](at::IntArrayRef shape) { return at::randint(-4, 5, shape, random, at::kDouble) / 4; };
    const at::Tensor labels = at::randint(vocab, {rows}, random, at::kLong).masked_fill(draw({rows}) > 0.5, -100);
    const at::Tensor upstream = draw({2, rows});
    const at::Tensor exact[] = {draw({rows, 6}).requires_grad_(), draw({vocab, 6}).requires_grad_(),
                                draw({vocab}).requires_grad_()};
    const at::Tensor logits = at::linear(exact[0], exact[1], exact[2]);
    logits.retain_grad();
    const at::Tensor expected = at::stack({reference::token_log_probs(logits / temperature, labels),
                                           reference::token_entropies(logits / temperature, labels)});
    expected.backward(upstream);

    const auto input = [&](int i) { return exact[i].detach().to(dtype()); };
    const at::Tensor inputs[] = {input(0).masked_fill((labels < 0).unsqueeze(1), NAN).requires_grad_(),
                                 input(1).requires_grad_(), input(2).requires_grad_()};
    const TokenPolicy policy = linear_token_log_probs(inputs[0], inputs[1], labels, inputs[2], temperature, chunking);
    const at::Tensor got = at::stack({policy.log_probs, policy.entropy});
    got.backward(upstream.to(at::kFloat));
    RC_ASSERT(within(got, expected, 1e-6 * expected.abs().clamp_min(7)));
    // A 16-bit product rounds the logits' gradient and its own result. No input is larger than 1.
    const at::ScalarType product = *chunking.product_dtype;
    const double rounding = product == at::kFloat ? 0 : product == at::kHalf ? 0x1p-10 : 0x1p-7;
    const at::Tensor slack = rounding * logits.grad().abs() + (product == at::kHalf ? 0x1p-24 : 0);
    const at::Tensor slacks[] = {slack.sum(1, true), slack.sum(0).unsqueeze(1), slack.sum(0)};
    for (int i = 0; i < 3; ++i) {
      const at::Tensor& right = exact[i].grad();
      RC_ASSERT(within(inputs[i].grad(), right, last_place(right, dtype()) + slacks[i] + 1e-5 / temperature));
    }
  }));
}

TEST_P(Policy, MinusInfinityHasNoProbabilityAndNanStaysInItsRow) {
  for (const int64_t vocab : {5, 4100}) {
    const at::Tensor bias = at::full({vocab}, -kInfinity, dtype());
    bias.slice(0, 1, 3).fill_(3);
    const at::Tensor hidden = at::tensor({0.F, 0.F, NAN}).unsqueeze(1).to(dtype()).requires_grad_();
    const at::Tensor weight = at::arange(vocab).clamp_max(3).unsqueeze(1).to(dtype());
    const auto [log_probs, entropy] =
        linear_token_log_probs(hidden, weight, at::tensor({1L, 0L, 1L}), bias, 0.5, {0, dtype()});
    (log_probs + entropy).backward(at::ones({3}));
    const auto agrees = [](const at::Tensor& got, at::ArrayRef<float> right) {
      return at::allclose(got.flatten().to(at::kFloat), at::tensor(right), 1e-6, 1e-6, true);
    };
    const float log_2 = std::log(2.F);
    EXPECT_TRUE(agrees(log_probs, {-log_2, -INFINITY, NAN})) << log_probs;
    EXPECT_TRUE(agrees(entropy, {log_2, log_2, NAN})) << entropy;
    EXPECT_TRUE(agrees(hidden.grad(), {-1, -3, NAN})) << hidden.grad();
  }
}

ISOLOSS_FOR_EVERY_FLAVOUR(Policy, at::kFloat, at::kBFloat16, at::kHalf);

}  // namespace
}  // namespace isoloss::ops
