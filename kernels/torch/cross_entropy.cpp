#include "isoloss/kernels/torch/cross_entropy.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <string>
#include <string_view>
#include <tuple>

#include "isoloss/kernels/torch/arguments.h"
#include "isoloss/kernels/torch/cross_entropy_cpu.h"
#include "isoloss/kernels/torch/huge_pages.h"

namespace isoloss::ops {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A schema has no structs, so every op ends with the fields of CrossEntropyOptions.
constexpr const char* kOptionsSchema =
    "*, int ignore_index=-100, str reduction='mean', bool shift=False, Tensor? normalizer=None";

std::string_view name_of(Reduction reduction) {
  return reduction == Reduction::kMean ? "mean" : reduction == Reduction::kSum ? "sum" : "none";
}

Reduction reduction_named(std::string_view name) {
  for (const Reduction reduction : {Reduction::kMean, Reduction::kSum, Reduction::kNone}) {
    if (name == name_of(reduction)) return reduction;
  }
  TORCH_CHECK_VALUE(false, "cross_entropy: reduction must be mean, sum or none, but got '", name, "'");
}

// Converts between the two forms of an op whose options follow the arguments `Leading`.
template <class Result, class... Leading>
struct Op {
  template <Result (*kFunction)(Leading..., const CrossEntropyOptions&)>
  static Result registered(Leading... leading, int64_t ignore_index, std::string_view reduction, bool shift,
                           const OptionalTensor& normalizer) {
    return kFunction(leading..., {ignore_index, reduction_named(reduction), shift, normalizer});
  }

  explicit Op(const char* name) : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Flat>()) {}

  Result operator()(Leading... leading, const CrossEntropyOptions& options) const {
    return handle_.call(leading..., options.ignore_index, name_of(options.reduction), options.shift,
                        options.normalizer);
  }

 private:
  using Flat = Result(Leading..., int64_t, std::string_view, bool, const OptionalTensor&);
  c10::TypedOperatorHandle<Flat> handle_;
};

using LossOp = Op<Tensor, const Tensor&, const Tensor&>;
using ForwardOp = Op<std::tuple<Tensor, Tensor>, const Tensor&, const Tensor&>;
using BackwardOp = Op<Tensor, const Tensor&, const Tensor&, const Tensor&, const Tensor&>;
using FusedOp = Op<Tensor, const Tensor&, double, const Tensor&, const Tensor&>;

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static Tensor forward(AutogradContext* context, const Tensor& logits, const Tensor& labels,
                        const CrossEntropyOptions& options) {
    static const ForwardOp op("isoloss::cross_entropy_forward");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [loss, states] = op(logits, labels, options);
    context->save_for_backward({states, logits, labels, options.normalizer.value_or(Tensor())});
    context->saved_data["ignore_index"] = options.ignore_index;
    context->saved_data["reduction"] = static_cast<int64_t>(options.reduction);
    context->saved_data["shift"] = options.shift;
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const BackwardOp op("isoloss::cross_entropy_backward");
    const variable_list saved = context->get_saved_variables();
    const CrossEntropyOptions options{.ignore_index = context->saved_data["ignore_index"].toInt(),
                                      .reduction = static_cast<Reduction>(context->saved_data["reduction"].toInt()),
                                      .shift = context->saved_data["shift"].toBool(),
                                      .normalizer = saved[3].defined() ? OptionalTensor(saved[3]) : std::nullopt};
    return {op(upstream[0], saved[0], saved[1], saved[2], options), Tensor(), Tensor()};
  }
};

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options) {
  // Before the dispatcher, whose own error for a wrong device is a page long.
  check_arguments("cross_entropy", logits, labels, options);
  return CrossEntropy::apply(logits, labels, options);
}

LossAndGradient cross_entropy_and_grad(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options,
                                       double grad_scale, const OptionalTensor& out) {
  static const FusedOp op("isoloss::cross_entropy_and_grad");
  check_arguments("cross_entropy_and_grad", logits, labels, options);
  if (out) check_out("cross_entropy_and_grad", logits, *out);
  const Tensor gradient = out ? *out : empty_on_huge_pages(logits);
  return {op(gradient, grad_scale, logits, labels, options), gradient};
}

TORCH_LIBRARY(isoloss, library) {
  const auto define = [&](const char* name, const char* leading, const char* result) {
    library.def(
        c10::str(name, "(", leading, "Tensor logits, Tensor labels, ", kOptionsSchema, ") -> ", result).c_str());
  };
  define("cross_entropy", "", "Tensor");
  define("cross_entropy_forward", "", "(Tensor, Tensor)");
  define("cross_entropy_backward", "Tensor upstream, Tensor states, ", "Tensor");
  define("cross_entropy_and_grad", "Tensor(a!) out, float grad_scale, ", "Tensor");
}

TORCH_LIBRARY_IMPL(isoloss, CompositeImplicitAutograd, library) {
  library.impl("cross_entropy", &LossOp::registered<cross_entropy>);
}

TORCH_LIBRARY_IMPL(isoloss, Autograd, library) {
  // Differentiating these, as a second derivative does, must raise and not give zeros.
  library.impl("cross_entropy_forward", torch::autograd::autogradNotImplementedFallback());
  library.impl("cross_entropy_backward", torch::autograd::autogradNotImplementedFallback());
  library.impl("cross_entropy_and_grad", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(isoloss, CPU, library) {
  library.impl("cross_entropy_forward", &ForwardOp::registered<cpu::cross_entropy_forward>);
  library.impl("cross_entropy_backward", &BackwardOp::registered<cpu::cross_entropy_backward>);
  library.impl("cross_entropy_and_grad", &FusedOp::registered<cpu::cross_entropy_and_grad>);
}

}  // namespace isoloss::ops
