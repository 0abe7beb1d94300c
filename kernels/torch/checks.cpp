#include "isoloss/kernels/torch/checks.h"

#include <c10/util/Exception.h>

#include "isoloss/kernels/torch/dtype.h"

namespace isoloss::ops {

void check_kind(const char* op, const Argument& argument) {
  const auto& [name, tensor, kind] = argument;
  TORCH_CHECK_VALUE(tensor.defined(), op, ": ", name, " must be a tensor, but got an undefined one");
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_nested(), op, ": ", name, " must be dense, but got ",
                    tensor.toString());
  const at::ScalarType dtype = tensor.scalar_type();
  const auto require = [&](Kind of, bool holds, const char* requirement) {
    TORCH_CHECK_TYPE(argument.kind != of || holds, op, ": ", argument.name, " must be ", requirement, ", but got ",
                     dtype);
  };
  require(Kind::kReal, at::isFloatingType(dtype), "floating point");
  require(Kind::kKernelReal, kernel_dtype(tensor).has_value(), "float32, bfloat16 or float16");
  require(Kind::kIds, at::isIntegralType(dtype, /*includeBool=*/false), "integers");
  require(Kind::kLabels, dtype == at::kLong, "int64");
  require(Kind::kMask, dtype == at::kBool, "boolean");
}

void check_same_device(const char* op, const Argument& argument, const Argument& first) {
  TORCH_CHECK_VALUE(argument.tensor.device() == first.tensor.device(), op, ": ", argument.name, " must be on ",
                    first.tensor.device(), " with ", first.name, ", but got ", argument.tensor.device());
}

// Broadcasting [B, T, 1] against [B, T] would give a wrong loss in silence, so shapes must be equal.
void check_alike(const char* op, std::initializer_list<Argument> arguments) {
  const Argument& first = *arguments.begin();
  for (const Argument& argument : arguments) {
    check_kind(op, argument);
    TORCH_CHECK_VALUE(argument.tensor.sizes() == first.tensor.sizes(), op, ": ", argument.name, " must have the shape ",
                      first.tensor.sizes(), " of ", first.name, ", but got ", argument.tensor.sizes());
    check_same_device(op, argument, first);
  }
}

void check_labelled(const char* op, const Argument& rows, const at::Tensor& labels) {
  check_kind(op, rows);
  check_kind(op, {"labels", labels, Kind::kLabels});
  const at::IntArrayRef sizes = rows.tensor.sizes();
  TORCH_CHECK_VALUE(!sizes.empty(), op, ": ", rows.name, " must have at least one dimension, but got a scalar");
  const at::IntArrayRef leading = sizes.slice(0, sizes.size() - 1);
  TORCH_CHECK_VALUE(labels.sizes() == leading, op, ": labels must have the shape ", leading, " to match ", rows.name,
                    " ", sizes, ", but got ", labels.sizes());
  check_same_device(op, {"labels", labels}, rows);
}

void check_matrix(const char* op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.dim() == 2, op, ": ", name, " must have the shape [B, T], but got ", tensor.sizes());
}

void check_not_negative(const char* op, const char* name, double value) {
  TORCH_CHECK_VALUE(value >= 0, op, ": ", name, " must be at least 0, but got ", value);
}

}  // namespace isoloss::ops
