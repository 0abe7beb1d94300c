#include "isoloss/kernels/torch/options.h"

#include <utility>

namespace isoloss::ops {

std::string_view name_of(Reduction reduction) {
  return reduction == Reduction::kMean ? "mean" : reduction == Reduction::kSum ? "sum" : "none";
}

Reduction reduction_named(std::string_view name) {
  for (const Reduction reduction : {Reduction::kMean, Reduction::kSum, Reduction::kNone}) {
    if (name == name_of(reduction)) return reduction;
  }
  TORCH_CHECK_VALUE(false, "cross_entropy: reduction must be mean, sum or none, but got '", name, "'");
}

std::string schema_with_options(const char* name, const char* leading, const char* result) {
  return c10::str(name, "(", leading,
                  ", *, int ignore_index=-100, str reduction='mean', bool shift=False, Tensor? normalizer=None, "
                  "Tensor? weight=None, float label_smoothing=0., float z_loss=0., float? softcap=None, "
                  "bool inplace_backward=False) -> ",
                  result);
}

void save(const char* op, torch::autograd::AutogradContext& context, Saved saved) {
  const CrossEntropyOptions& options = saved.options;
  for (const auto& [name, tensor] : {std::pair("normalizer", options.normalizer), {"weight", options.weight}}) {
    TORCH_CHECK_VALUE(!tensor || !tensor->requires_grad(), op, ": ", name,
                      " gets no gradient, but this one requires it; detach it");
    saved.tensors.push_back(tensor.value_or(at::Tensor()));
  }
  context.save_for_backward(std::move(saved.tensors));
  context.saved_data["ignore_index"] = options.ignore_index;
  context.saved_data["reduction"] = static_cast<int64_t>(options.reduction);
  context.saved_data["shift"] = options.shift;
  context.saved_data["label_smoothing"] = options.label_smoothing;
  context.saved_data["z_loss"] = options.z_loss;
  context.saved_data["softcap"] = options.softcap;
  context.saved_data["inplace_backward"] = options.inplace_backward;
}

Saved restore(torch::autograd::AutogradContext& context) {
  auto& data = context.saved_data;
  Saved saved{context.get_saved_variables(),
              {.ignore_index = data["ignore_index"].toInt(),
               .reduction = static_cast<Reduction>(data["reduction"].toInt()),
               .shift = data["shift"].toBool(),
               .label_smoothing = data["label_smoothing"].toDouble(),
               .z_loss = data["z_loss"].toDouble(),
               .softcap = data["softcap"].toOptional<double>(),
               .inplace_backward = data["inplace_backward"].toBool()}};
  for (OptionalTensor* tensor : {&saved.options.weight, &saved.options.normalizer}) {
    *tensor = if_defined(saved.tensors.back());
    saved.tensors.pop_back();
  }
  return saved;
}

}  // namespace isoloss::ops
