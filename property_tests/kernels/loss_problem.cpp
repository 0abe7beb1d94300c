#include "loss_problem.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>

#include "flavours.h"
#include "isoloss/reference/cross_entropy.h"

namespace isoloss::ops {
namespace {

enum Layout { kDense, kMisaligned, kEveryOther, kTransposed, kLayoutCount };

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

}  // namespace

void showValue(const Case& c, std::ostream& os) {
  os << "logits [" << c.batch << ", " << c.length << ", " << c.vocab << "], layout " << c.layout << ", seed " << c.seed
     << ", spread " << c.spread << ", centre " << c.centre << ", masked " << c.masked_share << ", upstream "
     << c.upstream << ", ignore_index " << c.ignore_index << ", reduction " << static_cast<int>(c.reduction)
     << ", shift " << c.shift << ", normalized " << c.normalized << ", weighted " << c.weighted << ", smoothing "
     << c.label_smoothing << ", z_loss " << c.z_loss << ", softcap " << c.softcap;
}

rc::Gen<Case> cases() {
  using namespace rc::gen;
  const auto vocab = weightedOneOf<int>({{12, range(1, 70)}, {8, range(70, 5100)}, {1, element(32000, 50257, 128256)}});
  return construct<Case>(range(1, 4), range(1, 5), vocab, range(0, kLayoutCount), range(0, 1 << 30),
                         element(1.0, 0.0, 0.01, 5.0, 40.0, 3000.0), element(0.0, 0.0, 100.0, -30000.0),
                         element(0.0, 0.0, 0.5, 1.0), element(1.0, -0.375, 0x1p-12, 65536.0), element(-100, 0),
                         element(Reduction::kMean, Reduction::kSum, Reduction::kNone), arbitrary<bool>(),
                         arbitrary<bool>(), arbitrary<bool>(), element(0.0, 0.0, 0.0, 0.1, 0.9),
                         element(0.0, 0.0, 1e-4, 0.01), element(0.0, 0.0, 0.0, 30.0, 0.7));
}

Problem make_problem(const Case& c, at::ScalarType dtype, bool varied_upstream) {
  const at::Generator random = at::detail::createCPUGenerator(c.seed);
  const at::Tensor classes = at::randint(c.vocab, {c.batch, c.length}, random, at::kLong);
  Problem p{.labels = classes.masked_fill(at::rand(classes.sizes(), random) < 0.3, c.ignore_index),
            .options = {.ignore_index = c.ignore_index,
                        .reduction = c.reduction,
                        .shift = c.shift,
                        .label_smoothing = c.label_smoothing,
                        .z_loss = c.z_loss}};
  reference::LossOptions exact_options{{}, c.label_smoothing, c.z_loss, c.softcap, c.ignore_index};
  if (c.softcap != 0) p.options.softcap = c.softcap;
  if (c.weighted) {
    p.options.weight = at::rand({c.vocab}, random) * 0.9 + 0.1;
    exact_options.weight = p.options.weight->to(at::kDouble);
  }
  const at::Tensor targets = p.labels.slice(1, c.shift);
  const int64_t predicting = targets.size(1);

  at::Tensor values = (at::randn({c.batch, c.length, c.vocab}, random) * c.spread + c.centre).to(dtype);
  const double magnitude = std::max(1.0, values.abs().max().item<double>());
  const at::Tensor masked = at::rand(values.sizes(), random) < c.masked_share;
  values.masked_fill_(masked.scatter(2, classes.roll(-int{c.shift}, 1).unsqueeze(2), false), -kInfinity);
  const at::Tensor exact = values.to(at::kDouble).requires_grad_();
  values.slice(1, predicting).fill_(NAN);
  values.slice(1, 0, predicting).masked_fill_((targets == c.ignore_index).unsqueeze(2), NAN);
  p.logits = laid_out(values, c.layout);

  p.loss = reference::token_losses(exact.slice(1, 0, predicting), targets, exact_options);
  double divisor = 1;
  if (c.reduction == Reduction::kMean) {
    divisor = reference::target_weight(targets, exact_options).item<double>();
    if (c.normalized) divisor = std::ceil(divisor) + 5;
    if (c.normalized) p.options.normalizer = at::scalar_tensor(divisor, at::kLong);
    if (divisor == 0) divisor = 1;
  }
  if (c.reduction != Reduction::kNone) p.loss = p.loss.sum() / divisor;
  p.upstream = (varied_upstream ? at::rand(p.loss.sizes(), random) : at::ones(p.loss.sizes())) * c.upstream;
  p.loss.backward(p.upstream.to(at::kDouble));
  p.gradient = exact.grad();
  // Smoothing over a logit of -inf rightly makes the loss infinite.
  const at::Tensor finite_loss = p.loss.detach().nan_to_num(0, 0, 0);
  p.loss_bound = 1e-6 * finite_loss.clamp_min(magnitude);
  const double row_loss = c.reduction == Reduction::kMean ? finite_loss.item<double>() : 0;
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
  RC_ASSERT((((loss.to(at::kDouble) - p.loss).abs() <= p.loss_bound) | (loss == p.loss)).all().item<bool>());
  const at::Tensor near = (gradient - p.gradient).abs() <= last_place(p.gradient, dtype) + p.gradient_bound;
  // At a scale of 65536, fp16 rightly overflows. Whether it does at the very edge is within the bound.
  const at::Tensor overflowed = gradient == (p.gradient + p.gradient.sign() * p.gradient_bound).to(dtype);
  RC_ASSERT((near | (overflowed & gradient.isinf())).all().item<bool>());
}

}  // namespace isoloss::ops
