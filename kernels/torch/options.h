#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>

#include <optional>
#include <string>
#include <string_view>

#include "isoloss/kernels/torch/cross_entropy.h"

// CrossEntropyOptions on their way through Torch's dispatcher and autograd, neither of which takes a struct.
namespace isoloss::ops {

using OptionalTensor = std::optional<at::Tensor>;

std::string_view name_of(Reduction reduction);
Reduction reduction_named(std::string_view name);

// The schema of an op whose options follow the arguments `leading`.
std::string schema_with_options(const char* name, const char* leading, const char* result);

// Converts between the two forms of such an op.
template <class Result, class... Leading>
struct Op {
  template <Result (*kFunction)(Leading..., const CrossEntropyOptions&)>
  static Result registered(Leading... leading, int64_t ignore_index, std::string_view reduction, bool shift,
                           const OptionalTensor& normalizer, const OptionalTensor& weight, double label_smoothing,
                           double z_loss, std::optional<double> softcap, bool inplace_backward) {
    return kFunction(leading..., {ignore_index, reduction_named(reduction), shift, normalizer, weight, label_smoothing,
                                  z_loss, softcap, inplace_backward});
  }

  explicit Op(const char* name) : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Flat>()) {}

  Result operator()(Leading... leading, const CrossEntropyOptions& o) const {
    return handle_.call(leading..., o.ignore_index, name_of(o.reduction), o.shift, o.normalizer, o.weight,
                        o.label_smoothing, o.z_loss, o.softcap, o.inplace_backward);
  }

 private:
  using Flat = Result(Leading..., int64_t, std::string_view, bool, const OptionalTensor&, const OptionalTensor&, double,
                      double, std::optional<double>, bool);
  c10::TypedOperatorHandle<Flat> handle_;
};

struct Saved {
  torch::autograd::variable_list tensors;
  CrossEntropyOptions options;
};

// The options' tensors get no gradient, so this refuses those that require one.
void save(const char* op, torch::autograd::AutogradContext& context, Saved saved);
Saved restore(torch::autograd::AutogradContext& context);

inline OptionalTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

}  // namespace isoloss::ops
