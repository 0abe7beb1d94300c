#include "isoloss/conformance/oracle/exact_loss.h"

#include <ATen/ATen.h>

#include "isoloss/reference/cross_entropy.h"

namespace isoloss::conformance {
namespace {

std::vector<double> numbers(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.detach().contiguous();
  return {dense.const_data_ptr<double>(), dense.const_data_ptr<double>() + dense.numel()};
}

}  // namespace

ExactLoss exact_loss(const LossCase& c, const Weights& inputs) {
  const auto input = [&](const char* name) { return at::tensor(inputs.at(name), at::kDouble); };
  const at::Tensor logits = input("logits").view({c.rows, c.vocab}).requires_grad_();
  const at::Tensor labels = input("labels").to(at::kLong).slice(0, c.shift);
  const reference::LossOptions options{c.weight ? input("weight") : at::ones({c.vocab}, at::kDouble), c.label_smoothing,
                                       c.z_loss, c.softcap, c.ignore_index};
  const at::Tensor z = logits.slice(0, 0, labels.size(0));
  ExactLoss exact{.largest_logit = logits.nan_to_num(0, 0, 0).abs().max().item<double>()};
  if (c.reduction == "mean") {
    exact.divisor = c.normalizer != 0 ? c.normalizer : reference::target_weight(labels, options).item<double>();
    if (exact.divisor == 0) exact.divisor = 1;
  }
  at::Tensor loss = reference::token_losses(z, labels, options);
  if (c.reduction != "none") loss = loss.sum(0, /*keepdim=*/true) / exact.divisor;
  const at::Tensor upstream = input("upstream");
  loss.backward(upstream);
  exact.loss = numbers(loss);
  exact.gradient = numbers(logits.grad());

  const at::Tensor capped = (c.softcap == 0 ? z : c.softcap * (z / c.softcap).tanh()).detach();
  const at::Tensor counts = labels.ne(c.ignore_index);
  const at::Tensor scale = (upstream.abs() * counts / exact.divisor).unsqueeze(1);
  const at::Tensor wanted =
      ((1 - c.label_smoothing) * at::one_hot(labels * counts, c.vocab).to(at::kDouble) + c.label_smoothing / c.vocab) *
      options.weight;
  const at::Tensor pull = wanted.sum(1, true) + 2 * c.z_loss * capped.logsumexp(1, true).abs();
  const auto of_all_rows = [&](const at::Tensor& part) {
    return numbers(at::constant_pad_nd(part * scale, {0, 0, 0, c.shift}));
  };
  exact.of_softmax = of_all_rows(capped.softmax(1) * pull);
  exact.of_labels = of_all_rows(wanted);
  return exact;
}

}  // namespace isoloss::conformance
