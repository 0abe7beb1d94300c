#include "isoloss/kernels/torch/cross_entropy.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <sys/mman.h>

#include <cmath>
#include <tuple>

#include "flavours.h"
#include "isoloss/kernels/torch/linear_cross_entropy.h"
#include "isoloss/reference/cross_entropy.h"
#include "loss_problem.h"

namespace isoloss::ops {
namespace {

class CrossEntropy : public Flavoured {};

TEST_P(CrossEntropy, AutogradAgreesWithTheReference) {
  EXPECT_TRUE(rc::check([&] {
    Problem p = make_problem(*cases(), dtype(), true);
    p.options.inplace_backward = *rc::gen::arbitrary<bool>();
    const at::Tensor before = p.logits.clone();
    const at::Tensor logits = p.logits.detach().requires_grad_();
    const at::Tensor loss = cross_entropy(logits, p.labels, p.options);
    loss.backward(p.upstream);
    assert_matches(p, loss, logits.grad());
    RC_ASSERT(p.logits.allclose(p.options.inplace_backward ? logits.grad() : before, 0, 0, true));
  }));
}

void check_one_pass(const Case& c, at::ScalarType dtype) {
  const Problem p = make_problem(c, dtype, false);
  const auto fresh = cross_entropy_and_grad(p.logits, p.labels, p.options, c.upstream);
  assert_matches(p, fresh.loss, fresh.gradient);
  const auto in_place = cross_entropy_and_grad(p.logits, p.labels, p.options, c.upstream, p.logits);
  assert_matches(p, in_place.loss, p.logits);
  const at::Tensor memory = at::empty({0}, dtype).set_(p.logits.storage());
  RC_ASSERT(memory.isnan().logical_not().sum().item<int64_t>() == p.logits.numel());
}

TEST_P(CrossEntropy, OnePassAgreesWithTheReference) {
  EXPECT_TRUE(rc::check([&] { check_one_pass(*cases(), dtype()); }));
}

// Each length takes another launch shape on a GPU, and the last two are too long for shared memory and for L2.
TEST_P(CrossEntropy, RealVocabularies) {
  for (const int64_t vocab : {4099, 9001, 32000, 50257, 128256, 524309}) {
    const bool options = vocab == 50257;
    const Case c{1, 3, vocab, 0, 1, 3, 0, 0, 65536, -100, Reduction::kMean, false, false, options, 0.1 * options};
    EXPECT_NO_THROW(check_one_pass(c, dtype())) << vocab;
  }
}

// A CPU takes a cheaper way through the blocks of a row that lie near its maximum so far, and through those that are
// within twice the softcap. Here the stretches of each row lie on both sides of those limits, in any order.
TEST_P(CrossEntropy, StretchesOfARowMayLieFarApart) {
  at::manual_seed(1);
  const at::Tensor levels = at::tensor({0., -3., 40., -55., 58., 61., -61., -83., -86., -89., -200., -kInfinity});
  for (const double centre : {0., -120., 60000.}) {
    for (const double softcap : {0., 30.}) {
      at::Tensor values = levels.take(at::randint(levels.numel(), {6, 5}, at::kLong)).repeat_interleave(1500, 1);
      values.select(1, 7000).fill_(0);
      const at::Tensor logits = (values + at::rand_like(values) + centre).to(dtype());
      const at::Tensor labels = at::tensor({7000, 7000, -100, 7000, 7000, 7000}, at::kLong);
      const at::Tensor exact = logits.to(at::kDouble).requires_grad_();
      const at::Tensor losses = reference::token_losses(exact, labels, {.softcap = softcap});
      losses.sum().backward();

      CrossEntropyOptions options{.reduction = Reduction::kNone};
      if (softcap != 0) options.softcap = softcap;
      const auto [loss, gradient] = cross_entropy_and_grad(logits, labels, options);
      // Stricter than the documented bound, which grows with the centre: only a softcap is let off so much.
      const double size = softcap == 0 ? 1 : softcap;
      EXPECT_TRUE(((loss - losses).abs() <= 1e-6 * losses.clamp_min(size)).all().item<bool>())
          << centre << " " << softcap;
      const at::Tensor bound = last_place(exact.grad(), dtype()) + 1e-6 * size;
      EXPECT_TRUE(((gradient - exact.grad()).abs() <= bound).all().item<bool>()) << centre << " " << softcap;
    }
  }
}

TEST_P(CrossEntropy, ACertainPredictionHasALossOfExactlyZero) {
  const at::Tensor tops = at::linspace(-150, 150, 41).unsqueeze(1);
  const at::Tensor logits = at::cat({tops, (tops - 60).expand({-1, 99})}, 1).to(dtype());
  const auto [losses, gradient] =
      cross_entropy_and_grad(logits, at::zeros({41}, at::kLong), {.reduction = Reduction::kNone});
  EXPECT_EQ(losses.abs().max().item<float>(), 0);
}

TEST_P(CrossEntropy, ASpoiledRowLeavesItsNeighboursAlone) {
  at::manual_seed(1);
  const at::Tensor clean = at::randn({5, 2500}).to(dtype());
  const at::Tensor labels = at::arange(5, at::kLong);
  const at::Tensor expected = cross_entropy_and_grad(clean, labels).gradient;
  for (const int row : {0, 2, 4}) {
    const at::Tensor logits = clean.clone();
    logits[row][1200] = -std::nan("");
    cross_entropy_and_grad(logits, labels, {}, 1, logits);
    const at::Tensor wanted = expected.clone();
    wanted[row] = std::nan("");
    EXPECT_TRUE(logits.allclose(wanted, 0, 0, true)) << row;
  }
}

TEST_P(CrossEntropy, ManyRowsAndDimensions) {
  at::manual_seed(2);
  const at::Tensor logits = at::randn({5, 3, 3, 3, 3, 3, 3, 2}).to(dtype()).permute({7, 6, 5, 4, 3, 2, 1, 0});
  const at::Tensor labels = at::randint(5, logits.sizes().slice(0, 7), at::kLong);
  const at::Tensor weight = at::rand({5});
  const at::Tensor exact = logits.to(at::kDouble).requires_grad_();
  const at::Tensor expected = at::cross_entropy_loss(exact.reshape({-1, 5}), labels.flatten(), weight.to(at::kDouble));
  expected.backward();
  const at::Tensor loss = cross_entropy_and_grad(logits, labels, {.weight = weight}, 1, logits).loss;
  EXPECT_NEAR(loss.item<double>(), expected.item<double>(), 1e-6);
  EXPECT_TRUE(logits.to(at::kDouble).allclose(exact.grad(), 0x1p-7, 1e-7));
}

// Three rows lie 2^31 elements apart, and only the last is on a readable page.
TEST_P(CrossEntropy, UsesWideOffsetsAndReadsNoIgnoredRow) {
  constexpr int64_t kStride = int64_t{1} << 31;
  const size_t element = c10::elementSize(dtype());
  const size_t bytes = (2 * kStride + 5) * element;
  auto* memory = static_cast<char*>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_NE(memory, MAP_FAILED);
  ASSERT_EQ(mprotect(memory + 2 * kStride * element, 5 * element, PROT_READ), 0);
  const auto [loss, gradient] = cross_entropy_and_grad(at::from_blob(memory, {3, 5}, {kStride, 1}, dtype()),
                                                       at::tensor({-100, -100, 4}, at::kLong), {}, 5);
  EXPECT_FLOAT_EQ(loss.item<float>(), std::log(5.F));
  EXPECT_FLOAT_EQ(gradient[2][4].item<float>(), -4);
  munmap(memory, bytes);
}

// A class that has all the probability and is not the target gets exactly the upstream value, which lays the rounding
// bare.
TEST_P(CrossEntropy, RoundsToNearestEven) {
  // Each sign, exponent and leading mantissa, with the ties of bf16 and fp16, their neighbours, infinities and NaNs.
  const at::Tensor bits = (at::arange(-(1 << 15), 1 << 15, at::kInt) * (1 << 16)).unsqueeze(1) +
                          at::tensor({0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff});
  const at::Tensor upstream = sample_of(bits.flatten().view(at::kFloat));
  // The wider rows are written as whole vectors.
  for (const auto& [width, step] : {std::pair(2, 1), {64, 11}}) {
    const at::Tensor some = upstream.slice(0, 0, std::nullopt, step);
    const at::Tensor likeliest = at::arange(some.size(0)).remainder(width - 1).unsqueeze(1);
    const at::Tensor logits = at::full({some.size(0), width}, -kInfinity, dtype()).scatter_(1, likeliest, 0);
    cross_entropy(logits.requires_grad_(), at::full(some.sizes(), width - 1, at::kLong),
                  {.reduction = Reduction::kNone})
        .backward(some);
    EXPECT_TRUE(logits.grad().gather(1, likeliest).flatten().allclose(some.to(dtype()), 0, 0, true)) << width;
  }
}

TEST_P(CrossEntropy, ReadsEveryFiniteValueExactly) {
  const at::Tensor all = at::arange(1 << 15, at::kShort).view(dtype() == at::kHalf ? at::kHalf : at::kBFloat16);
  const at::Tensor values = sample_of(all.masked_select(all.isfinite()).to(dtype()));
  const at::Tensor losses = cross_entropy(at::stack({values, -values}, 1), at::ones(values.sizes(), at::kLong),
                                          {.reduction = Reduction::kNone});
  const at::Tensor exact = at::stack({values, -values}, 1).to(at::kDouble);
  const at::Tensor expected = reference::token_losses(exact, at::ones(values.sizes(), at::kLong)).to(at::kFloat);
  EXPECT_TRUE(losses.allclose(expected, 2.4e-7, 0));
}

TEST_P(CrossEntropy, HugeLogitsKeepTheirSum) {
  const at::Tensor logits = at::full({1, 2048}, dtype() == at::kHalf ? 65504 : 3e38, dtype());
  const auto [loss, gradient] = cross_entropy_and_grad(logits, at::zeros({1}, at::kLong));
  EXPECT_FLOAT_EQ(loss.item<float>(), std::log(2048.f));
  EXPECT_EQ(gradient[0][1].item<float>(), 1.f / 2048);
}

TEST_P(CrossEntropy, NanOrInfinityAnywhereSpoilsItsRow) {
  for (const double poison : {std::nan(""), kInfinity}) {
    for (const double rest : {1.0, -kInfinity}) {
      const at::Tensor logits = sample_of(at::full({1061, 1061}, rest, dtype()).fill_diagonal_(poison), 50);
      const auto [losses, gradient] =
          cross_entropy_and_grad(logits, at::zeros({logits.size(0)}, at::kLong), {.reduction = Reduction::kNone});
      EXPECT_TRUE(losses.isnan().all().item<bool>() && gradient.isnan().all().item<bool>()) << poison << " in " << rest;
    }
  }
}

// Smoothing and the z-loss give such targets a loss, which must not be left undivided.
TEST_P(CrossEntropy, TheMeanOverNoWeightIsZero) {
  const at::Tensor logits = at::arange(12).view({4, 3}).to(dtype()).requires_grad_();
  const at::Tensor head = at::eye(3, logits.options());
  const auto check = [&](const at::Tensor& labels, const at::Tensor& weight) {
    for (const auto& normalizer : {std::optional<at::Tensor>(), std::optional(at::zeros({}))}) {
      CrossEntropyOptions options{.normalizer = normalizer, .weight = weight, .label_smoothing = 0.1, .z_loss = 0.1};
      const auto [fused, gradient] = cross_entropy_and_grad(logits.detach(), labels, options);
      const at::Tensor plain = cross_entropy(logits, labels, options);
      const at::Tensor linear = linear_cross_entropy(logits, head, labels, {}, options);
      (plain + linear).backward();
      for (const at::Tensor& each : {fused, gradient, plain, linear, logits.grad()}) {
        EXPECT_FALSE(each.any().item<bool>()) << each;
      }
      options.normalizer.reset();
      options.reduction = Reduction::kSum;
      EXPECT_NE(cross_entropy(logits, labels, options).item<float>(), 0);
    }
  };
  check(at::zeros({4}, at::kLong), at::tensor({0.F, 1.F, 1.F}));
  check(at::tensor({0, 1, -100, 2}, at::kLong), at::zeros({3}));
  check(at::tensor({0, 1, 1, 0}, at::kLong), at::tensor({-1.F, 1.F, 1.F}));
}

TEST_P(CrossEntropy, ThreadCountChangesNoBit) {
  at::manual_seed(1);
  const at::Tensor logits = at::randn({37, 5003}).to(dtype());
  const at::Tensor labels = at::randint(5003, {37}, at::kLong);
  const auto results = [&](int threads) {
    at::set_num_threads(threads);
    const auto [loss, gradient] = cross_entropy_and_grad(logits, labels);
    const at::Tensor leaf = logits.detach().requires_grad_();
    const at::Tensor with_autograd = cross_entropy(leaf, labels);
    with_autograd.backward();
    return at::cat({loss.flatten(), with_autograd.flatten(), gradient.flatten(), leaf.grad().flatten()});
  };
  EXPECT_TRUE(results(1).equal(results(3)));
}

ISOLOSS_FOR_EVERY_FLAVOUR(CrossEntropy, at::kFloat, at::kBFloat16, at::kHalf);

}  // namespace
}  // namespace isoloss::ops
