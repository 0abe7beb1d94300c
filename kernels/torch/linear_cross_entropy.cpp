// The gradients are found in the forward pass, while each chunk's logits exist, and the backward pass only scales them:
// three matrix products, as without chunks. That cannot serve an upstream gradient for each row, nor fp16 products,
// which would underflow without their factor. Then the backward pass computes the logits again: four products.
#include "isoloss/kernels/torch/linear_cross_entropy.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <array>
#include <tuple>

#include "isoloss/kernels/torch/checks.h"
#include "isoloss/kernels/torch/linear_pass.h"
#include "isoloss/kernels/torch/options.h"
#include "isoloss/kernels/torch/scaled.h"

namespace isoloss::ops {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using In = const Tensor&;
using Wanted = std::array<bool, 3>;
using PassOp = Op<std::tuple<Tensor, Tensor, Tensor, Tensor>, In, In, In, const OptionalTensor&, const OptionalTensor&,
                  Wanted, int64_t, at::ScalarType>;

constexpr const char* kOp = "linear_cross_entropy";

const PassOp& pass() {
  static const PassOp op("isoloss::linear_cross_entropy_pass");
  return op;
}

// Without the instructions, 16-bit products on a CPU are many times slower than fp32 ones.
at::ScalarType fastest_product(In hidden) {
  if (!hidden.is_cpu()) return hidden.scalar_type();
#ifdef __x86_64__
  if (hidden.scalar_type() == at::kBFloat16 && __builtin_cpu_supports("avx512bf16")) return at::kBFloat16;
#endif
  return at::kFloat;
}

struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  static Tensor forward(AutogradContext* context, In hidden, In weight, const OptionalTensor& bias, In labels,
                        const CrossEntropyOptions& options, const Chunking& chunking, Wanted wanted) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const at::ScalarType product = chunking.product_dtype.value_or(fastest_product(hidden));
    const bool ahead = options.reduction != Reduction::kNone && product != at::kHalf;
    auto [loss, of_hidden, of_weight, of_bias] =
        pass()(hidden, weight, labels, bias, {}, ahead ? wanted : Wanted{}, chunking.rows, product, options);
    save(kOp, *context, {{hidden, weight, bias.value_or(Tensor()), of_hidden, of_weight, of_bias, labels}, options});
    context->saved_data["ahead"] = ahead;
    context->saved_data["wanted"] = wanted;
    context->saved_data["rows"] = chunking.rows;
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
    variable_list gradients(7);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) gradients[i] = scaled_like(saved[i], saved[3 + i], factor);
    }
    return gradients;
  }
};

// As torch.nn.functional.linear would have it.
Tensor autocast(In tensor) {
  const c10::DeviceType type = tensor.device().type();
  const bool casts = at::autocast::is_autocast_available(type) && at::autocast::is_autocast_enabled(type) &&
                     tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
  return casts ? tensor.to(at::autocast::get_autocast_dtype(type)) : tensor;
}

Tensor flat(In hidden, In weight, In labels, const OptionalTensor& bias, int64_t chunk_rows,
            std::optional<at::ScalarType> product_dtype, const CrossEntropyOptions& options) {
  return linear_cross_entropy(hidden, weight, labels, bias, options, {chunk_rows, product_dtype});
}

}  // namespace

Tensor linear_cross_entropy(In hidden, In head_weight, In labels, const OptionalTensor& bias,
                            const CrossEntropyOptions& options, const Chunking& chunking) {
  for (const Argument& argument : {Argument{"hidden", hidden, Kind::kKernelReal},
                                   {"head_weight", head_weight},
                                   {"labels", labels, Kind::kLabels}}) {
    check_kind(kOp, argument);
    check_same_device(kOp, argument, {"hidden", hidden});
  }
  const bool records = at::GradMode::is_enabled();
  const Wanted wanted{records && hidden.requires_grad(), records && head_weight.requires_grad(),
                      records && bias && bias->requires_grad()};
  return LinearCrossEntropy::apply(autocast(hidden), autocast(head_weight),
                                   bias ? OptionalTensor(autocast(*bias)) : bias, labels, options, chunking, wanted);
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
