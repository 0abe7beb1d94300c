#include "isoloss/kernels/torch/cross_entropy.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <gtest/gtest.h>
#include <hwy/highway.h>
#include <rapidcheck.h>

#include <cmath>
#include <limits>
#include <ostream>
#include <tuple>

#include "isoloss/kernels/cpu/cross_entropy.h"
#include "isoloss/reference/cross_entropy.h"

namespace isoloss::ops {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
enum Layout { kDense, kMisaligned, kEveryOther, kTransposed, kLayoutCount };

struct Case {
  int64_t batch, length, vocab;
  int layout, seed;
  double spread, centre, masked_share, upstream;
  int64_t ignore_index;
  Reduction reduction;
  bool shift, normalized;
};

void showValue(const Case& c, std::ostream& os) {
  os << "logits [" << c.batch << ", " << c.length << ", " << c.vocab << "], layout " << c.layout << ", seed " << c.seed
     << ", spread " << c.spread << ", centre " << c.centre << ", masked " << c.masked_share << ", upstream "
     << c.upstream << ", ignore_index " << c.ignore_index << ", reduction " << static_cast<int>(c.reduction)
     << ", shift " << c.shift << ", normalized " << c.normalized;
}

rc::Gen<Case> cases() {
  using namespace rc::gen;
  const auto range = [](int low, int high) { return resize(rc::kNominalSize, inRange(low, high)); };
  const auto vocab = weightedOneOf<int>({{12, range(1, 70)}, {8, range(70, 3100)}, {1, element(32000, 50257, 128256)}});
  return construct<Case>(range(1, 4), range(1, 5), vocab, range(0, kLayoutCount), range(0, 1 << 30),
                         element(1.0, 0.0, 0.01, 5.0, 40.0, 3000.0), element(0.0, 0.0, 100.0, -30000.0),
                         element(0.0, 0.0, 0.5, 1.0), element(1.0, -0.375, 0x1p-12, 65536.0), element(-100, 0),
                         element(Reduction::kMean, Reduction::kSum, Reduction::kNone), arbitrary<bool>(),
                         arbitrary<bool>());
}

// A copy of `values` in the given layout. The gaps hold NaN, which spoils the result of a kernel that strays there.
at::Tensor laid_out(const at::Tensor& values, int layout) {
  const int64_t vocab = values.size(2);
  const auto gaps = [&](int64_t size) {
    return at::full({values.size(0), values.size(1), size}, NAN, values.options());
  };
  if (layout == kMisaligned) return gaps(vocab + 3).narrow(2, 1, vocab).copy_(values);
  if (layout == kEveryOther) return gaps(2 * vocab).slice(2, 0, 2 * vocab, 2).copy_(values);
  if (layout == kTransposed) return gaps(vocab).view({vocab, values.size(1), -1}).transpose(0, 2).copy_(values);
  return values.clone();
}

struct Problem {
  at::Tensor logits, labels, upstream;
  CrossEntropyOptions options;
  // From the float64 reference, each with the absolute error that fp32 arithmetic may add.
  at::Tensor loss, loss_bound, gradient, gradient_bound;
};

Problem make_problem(const Case& c, at::ScalarType dtype, bool varied_upstream) {
  const at::Generator random = at::detail::createCPUGenerator(c.seed);
  const at::Tensor classes = at::randint(c.vocab, {c.batch, c.length}, random, at::kLong);
  Problem p{.labels = classes.masked_fill(at::rand(classes.sizes(), random) < 0.3, c.ignore_index),
            .options = {.ignore_index = c.ignore_index, .reduction = c.reduction, .shift = c.shift}};
  const at::Tensor targets = p.labels.slice(1, c.shift);
  const int64_t predicting = targets.size(1);

  at::Tensor values = (at::randn({c.batch, c.length, c.vocab}, random) * c.spread + c.centre).to(dtype);
  const double magnitude = std::max(1.0, values.abs().max().item<double>());
  const at::Tensor masked = at::rand(values.sizes(), random) < c.masked_share;
  values.masked_fill_(masked.scatter(2, classes.roll(-int{c.shift}, 1).unsqueeze(2), false), -kInfinity);
  const at::Tensor exact = values.to(at::kDouble).requires_grad_();
  // Rows without a target must not matter.
  values.slice(1, predicting).fill_(NAN);
  values.slice(1, 0, predicting).masked_fill_((targets == c.ignore_index).unsqueeze(2), NAN);
  p.logits = laid_out(values, c.layout);

  const at::Tensor predictions = exact.slice(1, 0, predicting);
  p.loss = reference::token_losses(predictions, targets, c.ignore_index);
  const int64_t count = (targets != c.ignore_index).sum().item<int64_t>();
  int64_t divisor = 1;
  if (c.reduction == Reduction::kSum) {
    p.loss = p.loss.sum();
  } else if (c.reduction == Reduction::kMean && c.normalized) {
    divisor = count + 5;
    p.options.normalizer = at::scalar_tensor(divisor, at::kLong);
    p.loss = p.loss.sum() / divisor;
  } else if (c.reduction == Reduction::kMean) {
    divisor = std::max<int64_t>(count, 1);
    p.loss = reference::cross_entropy(predictions, targets, c.ignore_index);
  }
  p.upstream = (varied_upstream ? at::rand(p.loss.sizes(), random) : at::ones(p.loss.sizes())) * c.upstream;
  p.loss.backward(p.upstream.to(at::kDouble));
  p.gradient = exact.grad();
  p.loss_bound = 1e-6 * p.loss.detach().clamp_min(magnitude);
  const double row_loss = c.reduction == Reduction::kMean ? p.loss.item<double>() : 0;
  p.gradient_bound =
      at::scalar_tensor(1e-6 * std::max(magnitude, row_loss) * std::abs(c.upstream) / divisor, at::kDouble);
  return p;
}

at::Tensor last_place(const at::Tensor& exact, at::ScalarType dtype) {
  const double epsilon = dtype == at::kFloat ? 0x1p-23 : dtype == at::kBFloat16 ? 0x1p-7 : 0x1p-10;
  return exact.abs().clamp_min(dtype == at::kHalf ? 0x1p-14 : 0x1p-126).log2().floor().exp2() * epsilon;
}

void assert_matches(const Problem& p, const at::Tensor& loss, const at::Tensor& gradient) {
  const at::ScalarType dtype = p.logits.scalar_type();
  RC_ASSERT(loss.scalar_type() == at::kFloat && loss.sizes().equals(p.loss.sizes()));
  RC_ASSERT(gradient.scalar_type() == dtype && gradient.sizes().equals(p.logits.sizes()));
  RC_ASSERT(((loss.to(at::kDouble) - p.loss).abs() <= p.loss_bound).all().item<bool>());
  const at::Tensor near = (gradient - p.gradient).abs() <= last_place(p.gradient, dtype) + p.gradient_bound;
  // At a scale of 65536, fp16 rightly overflows. Whether it does at the very edge is within the bound.
  const at::Tensor overflowed = gradient == (p.gradient + p.gradient.sign() * p.gradient_bound).to(dtype);
  RC_ASSERT((near | (overflowed & gradient.isinf())).all().item<bool>());
}

class CrossEntropy : public testing::TestWithParam<std::tuple<int64_t, at::ScalarType>> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(std::get<0>(GetParam()));
    ASSERT_STREQ(kernels::cpu::instruction_set(), hwy::TargetName(std::get<0>(GetParam())));
    at::set_num_threads(1);
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
  at::ScalarType dtype() const { return std::get<1>(GetParam()); }
};

TEST_P(CrossEntropy, AutogradAgreesWithTheReference) {
  EXPECT_TRUE(rc::check([&] {
    const Problem p = make_problem(*cases(), dtype(), true);
    const at::Tensor before = p.logits.clone();
    const at::Tensor logits = p.logits.detach().requires_grad_();
    const at::Tensor loss = cross_entropy(logits, p.labels, p.options);
    loss.backward(p.upstream);
    assert_matches(p, loss, logits.grad());
    RC_ASSERT(p.logits.allclose(before, 0, 0, true));
  }));
}

TEST_P(CrossEntropy, OnePassAgreesWithTheReference) {
  EXPECT_TRUE(rc::check([&] {
    const Case c = *cases();
    const Problem p = make_problem(c, dtype(), false);
    const auto fresh = cross_entropy_and_grad(p.logits, p.labels, p.options, c.upstream);
    assert_matches(p, fresh.loss, fresh.gradient);
    const auto in_place = cross_entropy_and_grad(p.logits, p.labels, p.options, c.upstream, p.logits);
    RC_ASSERT(in_place.loss.equal(fresh.loss) && p.logits.equal(fresh.gradient));
    const at::Tensor memory = at::empty({0}, dtype()).set_(p.logits.storage());
    RC_ASSERT(memory.isnan().logical_not().sum().item<int64_t>() == p.logits.numel());
  }));
}

// A class that has all the probability and is not the target gets exactly the upstream value, which lays the rounding
// bare.
TEST_P(CrossEntropy, RoundsToNearestEven) {
  // Each sign, exponent and leading mantissa, with the ties of bf16 and fp16, their neighbours, infinities and NaNs.
  const at::Tensor bits = (at::arange(-(1 << 15), 1 << 15, at::kInt) * (1 << 16)).unsqueeze(1) +
                          at::tensor({0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff});
  const at::Tensor upstream = bits.flatten().view(at::kFloat);
  const at::Tensor logits = at::tensor({0.0, -kInfinity}).to(dtype()).repeat({upstream.size(0), 1}).requires_grad_();
  cross_entropy(logits, at::ones(upstream.sizes(), at::kLong), {.reduction = Reduction::kNone}).backward(upstream);
  EXPECT_TRUE(logits.grad().select(1, 0).allclose(upstream.to(dtype()), 0, 0, true));
}

TEST_P(CrossEntropy, ReadsEveryFiniteValueExactly) {
  const at::Tensor all = at::arange(1 << 15, at::kShort).view(dtype() == at::kHalf ? at::kHalf : at::kBFloat16);
  const at::Tensor values = all.masked_select(all.isfinite()).to(dtype());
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
      const at::Tensor logits = at::full({1061, 1061}, rest, dtype()).fill_diagonal_(poison);
      const auto [losses, gradient] =
          cross_entropy_and_grad(logits, at::zeros({1061}, at::kLong), {.reduction = Reduction::kNone});
      EXPECT_TRUE(losses.isnan().all().item<bool>() && gradient.isnan().all().item<bool>()) << poison << " in " << rest;
    }
  }
}

TEST_P(CrossEntropy, ThreadCountChangesNoBit) {
  at::manual_seed(1);
  const at::Tensor logits = at::randn({37, 5003}).to(dtype());
  const at::Tensor labels = at::randint(5003, {37}, at::kLong);
  const auto one = cross_entropy_and_grad(logits, labels);
  at::set_num_threads(3);
  const auto three = cross_entropy_and_grad(logits, labels);
  const at::Tensor loss = cross_entropy(logits.requires_grad_(), labels);
  loss.backward();
  EXPECT_TRUE(three.loss.equal(one.loss) && three.gradient.equal(one.gradient));
  EXPECT_TRUE(loss.equal(one.loss) && logits.grad().equal(one.gradient));
}

INSTANTIATE_TEST_SUITE_P(EveryInstructionSet, CrossEntropy,
                         testing::Combine(testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                                          testing::Values(at::kFloat, at::kBFloat16, at::kHalf)),
                         [](const auto& test) {
                           return c10::str(hwy::TargetName(std::get<0>(test.param)), "_", std::get<1>(test.param));
                         });

}  // namespace
}  // namespace isoloss::ops
