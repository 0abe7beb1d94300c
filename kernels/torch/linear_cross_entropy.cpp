// The gradients are found in the forward pass, while each chunk's logits exist, and the backward pass only scales them:
// three matrix products, as without chunks. That cannot serve an upstream gradient for each row, nor fp16 products,
// which would underflow without their factor. Then the backward pass computes the logits again: four products.
#include "isoloss/kernels/torch/linear_cross_entropy.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <tuple>

#include "isoloss/kernels/torch/head.h"
#include "isoloss/kernels/torch/options.h"
#include "isoloss/kernels/torch/scaled.h"

namespace isoloss::ops {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using In = const Tensor&;
using PassOp = Op<std::tuple<Tensor, Tensor, Tensor, Tensor>, In, In, In, const OptionalTensor&, const OptionalTensor&,
                  Wanted, int64_t, at::ScalarType>;

constexpr const char* kOp = "linear_cross_entropy";

const PassOp& pass() {
  static const PassOp op("isoloss::linear_cross_entropy_pass");
  return op;
}

// The loss and the wanted gradients, times `upstream` if that is given.
std::tuple<Tensor, Tensor, Tensor, Tensor> linear_pass(In hidden, In weight, In labels, const OptionalTensor& bias,
                                                       const OptionalTensor& upstream, Wanted wanted,
                                                       int64_t chunk_rows, at::ScalarType product,
                                                       const CrossEntropyOptions& options) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Head head{hidden, weight, bias, chunk_rows, product};
  check_head(kOp, head, labels);
  const Steps steps(kOp, labels, weight.size(0), options);
  const Tensor all_upstream = upstream ? steps.upstream_of_rows(*upstream) : Tensor();
  const Tensor all_stats = steps.empty_stats(labels.numel());
  const auto [of_hidden, of_weight, of_bias] = each_chunk(head, steps, wanted, [&](In index, In logits, In targets) {
    const Rows rows{logits, targets, steps.empty_stats(index.numel())};
    if (wanted == Wanted{}) {
      steps.row_stats(rows);
    } else {
      const bool per_row = upstream && all_upstream.dim() > 0;
      steps.fused(rows, {.out = logits, .upstream = per_row ? all_upstream.index_select(0, index) : all_upstream});
    }
    all_stats.index_copy_(0, index, rows.stats);
  });
  return {steps.finish(all_stats), of_hidden, of_weight, of_bias};
}

struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  static Tensor forward(AutogradContext* context, In hidden, In weight, const OptionalTensor& bias, In labels,
                        const CrossEntropyOptions& options, int64_t chunk_rows, at::ScalarType product, Wanted wanted) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const bool ahead = options.reduction != Reduction::kNone && product != at::kHalf;
    auto [loss, of_hidden, of_weight, of_bias] =
        pass()(hidden, weight, labels, bias, {}, ahead ? wanted : Wanted{}, chunk_rows, product, options);
    save(kOp, *context, {{hidden, weight, bias.value_or(Tensor()), of_hidden, of_weight, of_bias, labels}, options});
    context->saved_data["ahead"] = ahead;
    context->saved_data["wanted"] = wanted;
    context->saved_data["rows"] = chunk_rows;
    context->saved_data["product"] = product;
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    auto [saved, options] = restore(*context);
    auto& data = context->saved_data;
    const auto wanted = data["wanted"].to<Wanted>();
    OptionalTensor factor = upstream[0];
    if (!data["ahead"].toBool()) {
      std::tie(std::ignore, saved[3], saved[4], saved[5]) =
          pass()(saved[0], saved[1], saved[6], if_defined(saved[2]), factor, wanted, data["rows"].toInt(),
                 data["product"].toScalarType(), options);
      factor.reset();
    }
    variable_list gradients(8);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) gradients[i] = scaled_like(saved[i], saved[3 + i], factor);
    }
    return gradients;
  }
};

Tensor flat(In hidden, In weight, In labels, const OptionalTensor& bias, int64_t chunk_rows,
            std::optional<at::ScalarType> product_dtype, const CrossEntropyOptions& options) {
  return linear_cross_entropy(hidden, weight, labels, bias, options, {chunk_rows, product_dtype});
}

}  // namespace

Tensor linear_cross_entropy(In hidden, In head_weight, In labels, const OptionalTensor& bias,
                            const CrossEntropyOptions& options, const Chunking& chunking) {
  const Head head = head_of(kOp, hidden, head_weight, bias, labels, chunking.rows, chunking.product_dtype);
  return LinearCrossEntropy::apply(head.hidden, head.weight, head.bias, labels, options, head.chunk_rows, head.product,
                                   wanted_gradients(head));
}

TORCH_LIBRARY_FRAGMENT(isoloss, library) {
  library.def(
      schema_with_options(kOp,
                          "Tensor hidden, Tensor head_weight, Tensor labels, Tensor? bias=None, int chunk_rows=0, "
                          "ScalarType? product_dtype=None",
                          "Tensor")
          .c_str(),
      &Op<Tensor, In, In, In, const OptionalTensor&, int64_t, std::optional<at::ScalarType>>::registered<flat>);
  constexpr const char* kPass = "linear_cross_entropy_pass";
  library.def(schema_with_options(kPass,
                                  "Tensor hidden, Tensor head_weight, Tensor labels, Tensor? bias, Tensor? upstream, "
                                  "bool[3] wanted, int chunk_rows, ScalarType product_dtype",
                                  "(Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
  library.impl(kPass, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, &PassOp::registered<linear_pass>));
  library.impl(kPass, torch::dispatch(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace isoloss::ops
