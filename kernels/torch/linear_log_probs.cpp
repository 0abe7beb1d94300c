// Each row has upstream gradients of its own, so the backward pass computes the logits again: four matrix products.
#include "isoloss/kernels/torch/linear_log_probs.h"

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <cmath>
#include <tuple>

#include "isoloss/kernels/torch/dtype.h"
#include "isoloss/kernels/torch/head.h"
#include "isoloss/kernels/torch/options.h"
#include "isoloss/kernels/torch/scaled.h"

namespace isoloss::ops {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using In = const Tensor&;

constexpr const char* kOp = "linear_token_log_probs";

// The results and `upstream` are [..., 2]: the log-probability and the entropy. The wanted gradients follow them.
std::tuple<Tensor, Tensor, Tensor, Tensor> policy_pass(In hidden, In weight, In labels, const OptionalTensor& bias,
                                                       const OptionalTensor& upstream, Wanted wanted,
                                                       int64_t chunk_rows, at::ScalarType product, double temperature) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Head head{hidden, weight, bias, chunk_rows, product};
  check_head(kOp, head, labels);
  const auto inverse = static_cast<float>(1 / temperature);
  TORCH_CHECK_VALUE(temperature > 0 && std::isnormal(inverse), kOp,
                    ": temperature must be positive and finite, but is ", temperature);
  std::vector<int64_t> shape = labels.sizes().vec();
  shape.push_back(2);
  const Tensor results = at::zeros({labels.numel(), 2}, hidden.options().dtype(at::kFloat));
  TORCH_CHECK_VALUE(upstream ? upstream->sizes().equals(shape) && upstream->options().type_equal(results.options())
                             : wanted == Wanted{},
                    kOp, ": a gradient needs an upstream one that is float32 of the shape ", at::IntArrayRef(shape));

  const Steps steps(kOp, labels, weight.size(0), {.reduction = Reduction::kNone});
  const OnDevice device(kOp, hidden.device());
  const Tensor all_upstream = upstream ? upstream->reshape(results.sizes()) : Tensor();
  const auto [of_hidden, of_weight, of_bias] = each_chunk(head, steps, wanted, [&](In index, In logits, In targets) {
    const Tensor factors = upstream ? all_upstream.index_select(0, index).contiguous() : Tensor();
    const Tensor found = at::empty({index.numel(), 2}, results.options());
    const kernels::Layout starts{1, {logits.size(0)}, {logits.stride(0)}};
    device->policy.policy({.dtype = *kernel_dtype(logits),
                           .logits = {logits.mutable_data_ptr(), starts, logits.size(1)},
                           .rows = index.numel(),
                           .targets = targets.const_data_ptr<int64_t>(),
                           .inverse_temperature = inverse,
                           .results = found.mutable_data_ptr<float>(),
                           .upstream = upstream ? factors.const_data_ptr<float>() : nullptr},
                          device.queue());
    results.index_copy_(0, index, found);
  });
  return {results.view(shape), of_hidden, of_weight, of_bias};
}

const auto& pass() {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("isoloss::linear_token_log_probs_pass", "")
                             .typed<decltype(policy_pass)>();
  return op;
}

struct LinearPolicy : torch::autograd::Function<LinearPolicy> {
  static Tensor forward(AutogradContext* context, In hidden, In weight, const OptionalTensor& bias, In labels,
                        Wanted wanted, int64_t chunk_rows, at::ScalarType product, double temperature) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({hidden, weight, bias.value_or(Tensor()), labels});
    context->saved_data["wanted"] = wanted;
    context->saved_data["rows"] = chunk_rows;
    context->saved_data["product"] = product;
    context->saved_data["temperature"] = temperature;
    return std::get<0>(pass().call(hidden, weight, labels, bias, {}, Wanted{}, chunk_rows, product, temperature));
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const auto wanted = data["wanted"].to<Wanted>();
    variable_list gradients(8);
    std::tie(std::ignore, gradients[0], gradients[1], gradients[2]) =
        pass().call(saved[0], saved[1], saved[3], if_defined(saved[2]), upstream[0], wanted, data["rows"].toInt(),
                    data["product"].toScalarType(), data["temperature"].toDouble());
    for (size_t i = 0; i < wanted.size(); ++i) {
      gradients[i] = wanted[i] ? scaled_like(saved[i], gradients[i], std::nullopt) : Tensor();
    }
    return gradients;
  }
};

std::tuple<Tensor, Tensor> flat(In hidden, In weight, In labels, const OptionalTensor& bias, double temperature,
                                int64_t chunk_rows, std::optional<at::ScalarType> product_dtype) {
  const auto [log_probs, entropy] =
      linear_token_log_probs(hidden, weight, labels, bias, temperature, {chunk_rows, product_dtype});
  return {log_probs, entropy};
}

}  // namespace

TokenPolicy linear_token_log_probs(In hidden, In head_weight, In labels, const OptionalTensor& bias, double temperature,
                                   const Chunking& chunking) {
  const Head head = head_of(kOp, hidden, head_weight, bias, labels, chunking.rows, chunking.product_dtype);
  const Tensor both = LinearPolicy::apply(head.hidden, head.weight, head.bias, labels, wanted_gradients(head),
                                          head.chunk_rows, head.product, temperature);
  return {both.select(-1, 0).clone(at::MemoryFormat::Contiguous),
          both.select(-1, 1).clone(at::MemoryFormat::Contiguous)};
}

TORCH_LIBRARY_FRAGMENT(isoloss, library) {
  library.def(
      "linear_token_log_probs(Tensor hidden, Tensor head_weight, Tensor labels, Tensor? bias=None, "
      "float temperature=1., int chunk_rows=0, ScalarType? product_dtype=None) -> (Tensor, Tensor)",
      flat);
  constexpr const char* kPass = "linear_token_log_probs_pass";
  library.def(
      "linear_token_log_probs_pass(Tensor hidden, Tensor head_weight, Tensor labels, Tensor? bias, Tensor? upstream, "
      "bool[3] wanted, int chunk_rows, ScalarType product_dtype, float temperature) -> (Tensor, Tensor, Tensor, "
      "Tensor)");
  library.impl(kPass, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &policy_pass));
  library.impl(kPass, torch::dispatch(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace isoloss::ops
