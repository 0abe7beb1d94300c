#include "isoloss/kernels/torch/multi_tensor.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cmath>
#include <vector>

#include "flavours.h"

namespace isoloss::ops {
namespace {

enum Layout { kDense, kTransposed, kEveryOther };

// A view into a larger tensor of NaN, which spoils the result of a kernel that reads outside it.
struct Guarded {
  at::Tensor memory, view;

  bool guards_are_intact() const { return (memory.isnan().sum() == memory.numel() - view.numel()).item<bool>(); }
};

Guarded draw_tensor(at::IntArrayRef shape, const at::Generator& random) {
  const at::ScalarType dtype = *rc::gen::element(at::kFloat, at::kBFloat16, at::kHalf, at::kDouble);
  const Layout layout = *rc::gen::element(kDense, kDense, kDense, kTransposed, kEveryOther);
  const int64_t size = shape[0] * shape[1];
  const at::Tensor memory = at::full({2 * size + 40}, NAN, dtype);
  const at::Tensor view = layout == kDense        ? memory.narrow(0, 3, size).view(shape)
                          : layout == kTransposed ? memory.narrow(0, 3, size).view({shape[1], shape[0]}).t()
                                                  : memory.slice(0, 3, 3 + 2 * size, 2).view(shape);
  view.copy_(at::randn(shape, random, at::kDouble) * *rc::gen::element(1.0, 1e-5, 100.0));
  return {memory, view};
}

std::vector<int64_t> draw_shape() {
  return {*range(1, 3),
          *rc::gen::weightedOneOf<int>({{12, range(0, 70)}, {4, range(70, 1100)}, {1, range(16380, 16390)}})};
}

class MultiTensor : public Flavoured {};

TEST_P(MultiTensor, UnscaleRoundsToNearestAndSumsWhatItStored) {
  EXPECT_TRUE(rc::check([] {
    const at::Generator random = at::detail::createCPUGenerator(*range(0, 1 << 30));
    const double factor = *rc::gen::element(1.0, 0x1p-16, 1.0 / 3, 4.0);
    std::vector<Guarded> tensors;
    std::vector<at::Tensor> gradients{at::Tensor()};
    std::vector<at::Tensor> expected;
    double sum = 0;
    for (int count = *range(0, 6); count > 0; --count) {
      tensors.push_back(draw_tensor(draw_shape(), random));
      const at::Tensor& view = gradients.emplace_back(tensors.back().view);
      expected.push_back((view.to(at::promote_types(view.scalar_type(), at::kFloat)) * factor).to(view.scalar_type()));
      sum += expected.back().to(at::kDouble).square().sum().item<double>();
    }
    const UnscaleResult result = unscale_check_norm(gradients, factor);
    RC_ASSERT(!result.non_finite && std::abs(result.sum_of_squares - sum) <= 1e-13 * sum);
    for (size_t i = 0; i < tensors.size(); ++i) {
      RC_ASSERT(tensors[i].view.equal(expected[i]) && tensors[i].guards_are_intact());
    }
  }));
}

TEST_P(MultiTensor, UnscaleFlagsOneBadElementAnywhere) {
  EXPECT_TRUE(rc::check([] {
    const at::Generator random = at::detail::createCPUGenerator(*range(0, 1 << 30));
    const std::vector<int64_t> shape = draw_shape();
    RC_PRE(shape[1] > 0);
    const at::Tensor bad = draw_tensor(shape, random).view;
    bad[-1][*range(0, static_cast<int>(shape[1]))].fill_(*rc::gen::element(NAN, INFINITY, -INFINITY));
    RC_ASSERT(unscale_check_norm({at::ones(5), bad, at::ones(3, at::kDouble)}, *rc::gen::element(1.0, 0.5)).non_finite);
  }));
}

TEST_P(MultiTensor, UnscaleIsRightAtTheEndsOfTheRange) {
  for (const double value : {0x1p127, 0x1p-140}) {
    const UnscaleResult result = unscale_check_norm({at::full({100}, value)}, 1);
    EXPECT_FALSE(result.non_finite);
    EXPECT_EQ(result.sum_of_squares, 100 * value * value);
  }
  EXPECT_TRUE(unscale_check_norm({at::full({1}, 40000, at::kHalf)}, 2).non_finite);
  EXPECT_EQ(unscale_check_norm({at::full({1}, 0x1p100)}, 0x1p-160).sum_of_squares, 0x1p-120);
}

TEST_P(MultiTensor, ScaleAccumulateRoundsOnce) {
  EXPECT_TRUE(rc::check([] {
    const at::Generator random = at::detail::createCPUGenerator(*range(0, 1 << 30));
    const double scale = *rc::gen::element(1.0, 0.0, -0.125, 1.0 / 7, 3.0);
    const bool accumulate = *rc::gen::arbitrary<bool>();
    std::vector<Guarded> tensors;
    std::vector<at::Tensor> destinations, sources, lowest, highest;
    for (int count = *range(0, 6); count > 0; --count) {
      const std::vector<int64_t> shape = draw_shape();
      tensors.push_back(draw_tensor(shape, random));
      const at::Tensor& destination = destinations.emplace_back(tensors.back().view);
      const bool in_place = *range(0, 6) == 0;
      sources.push_back(in_place ? destination : draw_tensor(shape, random).view);
      const at::Tensor product = sources.back().to(at::kDouble) * scale;
      const at::Tensor exact = accumulate ? product + destination : product;
      // The factor, the product and the sum are each rounded to fp32, or to float64.
      const double epsilon = destination.scalar_type() == at::kDouble ? 0x1p-52 : 0x1p-23;
      const at::Tensor slack = epsilon * (product.abs() + exact.abs());
      lowest.push_back((exact - slack).to(destination.scalar_type()));
      highest.push_back((exact + slack).to(destination.scalar_type()));
      if (!accumulate && !in_place) destination.fill_(NAN);
    }
    scale_accumulate(destinations, sources, scale, accumulate);
    for (size_t i = 0; i < tensors.size(); ++i) {
      RC_ASSERT(((lowest[i] <= destinations[i]) & (destinations[i] <= highest[i])).all().item<bool>());
      RC_ASSERT(tensors[i].guards_are_intact());
    }
  }));
}

at::Tensor draw_view(const at::Tensor& memory, int64_t size) {
  return memory.as_strided({size}, {*rc::gen::element(1, 1, 2)}, *range(0, 12));
}

TEST_P(MultiTensor, UnscaleMultipliesASharedElementOnce) {
  EXPECT_TRUE(rc::check([] {
    const at::Tensor before = at::arange(40, at::dtype(*rc::gen::element(at::kFloat, at::kHalf, at::kDouble)));
    const at::Tensor memory = before.clone();
    const at::Tensor expected = before.clone();
    std::vector<at::Tensor> gradients;
    double sum = 0;
    for (int count = *range(1, 5); count > 0; --count) {
      at::Tensor view = draw_view(memory, *range(0, 14));
      if (view.numel() > 3 && *range(0, 4) == 0) view = view.unfold(0, 3, 1);
      const auto same_in = [&](const at::Tensor& other) {
        return other.as_strided(view.sizes(), view.strides(), view.storage_offset());
      };
      same_in(expected).copy_(same_in(before) / 4);
      const int mentions = *range(1, 3);
      sum += mentions * same_in(expected).to(at::kDouble).square().sum().item<double>();
      gradients.insert(gradients.end(), mentions, view);
    }
    const double squares = *rc::gen::arbitrary<bool>()
                               ? unscale_check_norm(gradients, 0.25).sum_of_squares
                               : unscale_check_norm(gradients, at::scalar_tensor(0.25)).sum_of_squares.item<double>();
    RC_ASSERT(memory.equal(expected) && squares == sum);
  }));
}

TEST_P(MultiTensor, TheFactorMayBeOneOfTheElements) {
  const at::Tensor memory = at::full({3 * 16384}, 0.5);
  unscale_check_norm(memory.split(16384), memory[0]);
  EXPECT_TRUE(memory.eq(0.25).all().item<bool>());
}

TEST_P(MultiTensor, ScaleAccumulateReadsAllSourcesFirst) {
  EXPECT_TRUE(rc::check([] {
    const at::Tensor memory = at::arange(40, at::kFloat);
    const at::Tensor expected = memory.clone();
    const bool accumulate = *rc::gen::arbitrary<bool>();
    std::vector<at::Tensor> destinations, sources;
    for (int count = *range(1, 4); count > 0; --count) {
      const at::Tensor to = destinations.emplace_back(draw_view(memory, *range(0, 14)));
      const at::Tensor from = sources.emplace_back(*range(0, 3) == 0 ? to : draw_view(memory, to.numel()));
      const at::Tensor part = expected.as_strided(to.sizes(), to.strides(), to.storage_offset());
      part.copy_(accumulate ? part + 3 * from : 3 * from);
    }
    scale_accumulate(destinations, sources, 3, accumulate);
    RC_ASSERT(memory.equal(expected));
  }));
}

TEST_P(MultiTensor, TheThreadCountChangesNoBit) {
  at::manual_seed(1);
  const std::vector<at::Tensor> sources{at::randn(7), at::randn(100003).to(at::kBFloat16), at::randn(0),
                                        at::randn(40001)};
  const auto run = [&](int threads) {
    at::set_num_threads(threads);
    std::vector<at::Tensor> sums;
    for (const at::Tensor& source : sources) sums.push_back(at::ones(source.sizes()));
    scale_accumulate(sums, sources, 0.3, true);
    const double sum_of_squares = unscale_check_norm(sums, 0.7).sum_of_squares;
    return std::pair(at::cat(sums), sum_of_squares);
  };
  const auto one = run(1);
  const auto three = run(3);
  EXPECT_TRUE(one.first.equal(three.first));
  EXPECT_EQ(one.second, three.second);
}

// More tensors than one launch takes, at every alignment.
TEST_P(MultiTensor, ALongListWithAStoredFactor) {
  at::manual_seed(2);
  const at::Tensor memory = at::randn(200 * 301);
  const at::Tensor expected = memory * 0.25;
  const auto [non_finite, squares] = unscale_check_norm(memory.split(301), at::scalar_tensor(0.25));
  EXPECT_TRUE(memory.equal(expected));
  EXPECT_FALSE(non_finite.item<bool>());
  EXPECT_NEAR(squares.item<double>(), expected.to(at::kDouble).square().sum().item<double>(), 1e-9);
}

TEST_P(MultiTensor, TheScalerFollowsTorchs) {
  at::Tensor scale = at::scalar_tensor(65536);
  at::Tensor clean_steps = at::zeros({}, at::kInt);
  at::Tensor their_scale = scale.clone();
  at::Tensor their_steps = clean_steps.clone();
  for (const char step : std::string("...x..xx.......x")) {
    update_scale(scale, clean_steps, at::scalar_tensor(step == 'x', at::kBool), 2, 0.5, 3);
    at::_amp_update_scale_(their_scale, their_steps, at::scalar_tensor(step == 'x'), 2, 0.5, 3);
    ASSERT_TRUE(scale.equal(their_scale) && clean_steps.equal(their_steps));
  }
  update_scale(scale.fill_(0x1p127), clean_steps, at::zeros({}, at::kBool), 2, 0.5, 1);
  EXPECT_EQ(scale.item<double>(), 0x1p127);
}

ISOLOSS_FOR_EVERY_FLAVOUR(MultiTensor, at::kFloat);

TEST(MultiTensorOps, TakeSparseGradientsAndParameters) {
  const at::Tensor sparse = at::tensor({0.f, 6.f, 8.f}).to_sparse();
  EXPECT_EQ(unscale_check_norm({sparse}, 0.5).sum_of_squares, 25);
  const at::Tensor parameter = at::ones(3).requires_grad_();
  const at::Tensor loss = parameter.square().sum();
  scale_accumulate({parameter}, {sparse}, 2, true);
  EXPECT_TRUE(parameter.equal(at::tensor({1.f, 7.f, 9.f})));
  EXPECT_THROW(loss.backward(), c10::Error);
}

TEST(MultiTensorOps, BadArgumentsAreNamedAndChangeNothing) {
  const at::Tensor good = at::ones(3);
  const auto says = [](const char* text) { return testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text)); };
  EXPECT_THAT([&] { unscale_check_norm({good}, 0); }, says("finite and positive, but got 0"));
  EXPECT_THAT([&] { unscale_check_norm({good, at::ones(3, at::kLong)}, 2); }, says("gradients[1] is Long"));
  EXPECT_THAT([&] { unscale_check_norm({good, at::ones(1).expand(3)}, 2); }, says("must not overlap"));
  EXPECT_THAT([&] { scale_accumulate({good}, {good, good}, 2, true); }, says("1 destinations and 2 sources"));
  EXPECT_THAT([&] { scale_accumulate({good}, {good}, NAN, true); }, says("scale must be finite"));
  EXPECT_THAT([&] { scale_accumulate({good, at::ones(2)}, {good, good}, 2, true); },
              says("sources[1] must have the shape [2]"));
  EXPECT_THAT([&] { scale_accumulate({good}, {at::Tensor()}, 2, true); }, says("sources[0] is not"));
  EXPECT_THAT([&] { unscale_check_norm({good, good.view(at::kHalf)}, 2); }, says("one dtype, but are Float and Half"));
  EXPECT_THAT([&] { scale_accumulate({good.unfold(0, 2, 1)}, {at::ones({2, 2})}, 2, true); }, says("must not overlap"));
  EXPECT_THAT([&] { update_scale(good[0], good.view(at::kInt)[0], good[0] > 0); }, says("must not share memory"));
  EXPECT_TRUE(good.equal(at::ones(3)));
}

}  // namespace
}  // namespace isoloss::ops
