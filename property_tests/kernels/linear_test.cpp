#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <vector>

#include "flavours.h"
#include "isoloss/kernels/torch/linear_cross_entropy.h"
#include "isoloss/reference/cross_entropy.h"
#include "loss_problem.h"

namespace isoloss::ops {
namespace {

class Linear : public Flavoured {};

double largest(const at::Tensor& values) { return values.numel() == 0 ? 0 : values.abs().max().item<double>(); }

TEST_P(Linear, AgreesWithTheReferenceInAnyChunks) {
  EXPECT_TRUE(rc::check([&] {
    Case c = *cases();
    c.vocab = std::min<int64_t>(c.vocab, 9001);
    c.upstream = std::min(c.upstream, 256.0);
    const Problem p = make_problem(c, dtype(), true);
    const Chunking chunking{*range(0, 5), *rc::gen::element(at::kFloat, dtype())};
    const at::Generator random = at::detail::createCPUGenerator(c.seed);
    // Small multiples of 1/4, so that the logits are exact in every dtype and only the gradients are rounded.
    const auto draw = [&](at::IntArrayRef shape) { return at::randint(-4, 5, shape, random, at::kDouble) / 4; };
    const std::vector<at::Tensor> exact{draw({c.batch, c.length, 6}), draw({c.vocab, 6}), draw({c.vocab})};
    std::vector<at::Tensor> inputs;
    for (const at::Tensor& input : exact) inputs.push_back(input.to(dtype()));
    inputs[0].masked_fill_(p.logits.isnan().any(2, true), NAN);
    for (size_t i = 0; i < 3; ++i) inputs[i].requires_grad_(*range(0, 4) > 0), exact[i].requires_grad_();
    const bool biased = *rc::gen::arbitrary<bool>();
    RC_PRE(inputs[0].requires_grad() || inputs[1].requires_grad());

    const reference::LossOptions options{c.weighted ? p.options.weight->to(at::kDouble) : at::Tensor(),
                                         c.label_smoothing, c.z_loss, c.softcap, c.ignore_index};
    const at::Tensor targets = p.labels.slice(1, c.shift);
    const at::Tensor logits = exact[0].matmul(exact[1].t()) + exact[2] * double(biased);
    logits.retain_grad();
    at::Tensor expected = reference::token_losses(logits.slice(1, 0, targets.size(1)), targets, options);
    double divisor = 1;
    if (c.reduction == Reduction::kMean) {
      divisor = p.options.normalizer.value_or(reference::target_weight(targets, options)).item<double>();
      if (divisor == 0) divisor = 1;
    }
    if (c.reduction != Reduction::kNone) expected = expected.sum() / divisor;
    expected.backward(p.upstream.to(at::kDouble));

    const at::Tensor loss = linear_cross_entropy(inputs[0], inputs[1], p.labels,
                                                 biased ? std::optional(inputs[2]) : std::nullopt, p.options, chunking);
    loss.backward(p.upstream);
    RC_ASSERT(loss.sizes().equals(expected.sizes()));
    RC_ASSERT(largest(loss - expected) <= 1e-6 * std::max(7.0, largest(expected)));
    // A 16-bit product rounds the logits' gradient and its own result. No input is larger than 1.
    const at::ScalarType product = *chunking.product_dtype;
    const double rounding = product == at::kFloat ? 0 : product == at::kHalf ? 0x1p-10 : 0x1p-7;
    const at::Tensor slack = rounding * logits.grad().abs() + (product == at::kHalf ? 0x1p-24 : 0);
    const at::Tensor of_class = slack.sum(at::IntArrayRef{0, 1});
    const at::Tensor slacks[] = {slack.sum(2, true), of_class.unsqueeze(1), of_class};
    for (size_t i = 0; i < 2U + biased; ++i) {
      RC_ASSERT(inputs[i].grad().defined() == inputs[i].requires_grad());
      if (!inputs[i].requires_grad()) continue;
      const at::Tensor bound = last_place(exact[i].grad(), dtype()) + slacks[i] + 1e-5 * std::abs(c.upstream) / divisor;
      RC_ASSERT(((inputs[i].grad() - exact[i].grad()).abs() <= bound).all().item<bool>());
    }
  }));
}

// Summed in the inputs' dtype, the head's gradient would stop growing after some hundred equal chunks. Rounded before
// the factor, it would be 0 in fp16.
TEST_P(Linear, ManySmallGradientsAreNeitherLostNorRoundedEarly) {
  for (const at::ScalarType product : {at::kFloat, dtype()}) {
    const at::Tensor weight = at::zeros({2, 1}, dtype()).requires_grad_();
    const at::Tensor loss =
        linear_cross_entropy(at::ones({2100, 1}, dtype()), weight, at::zeros({2100}, at::kLong), {},
                             {.normalizer = at::scalar_tensor(0x1p26)}, {1 + is_emulated() * 6, product});
    (loss * 65536).backward();
    EXPECT_EQ(weight.grad()[1].item<double>(), at::scalar_tensor(2100 * 0x1p-11, dtype()).item<double>());
  }
}

ISOLOSS_FOR_EVERY_FLAVOUR(Linear, at::kFloat, at::kBFloat16, at::kHalf);

}  // namespace
}  // namespace isoloss::ops
