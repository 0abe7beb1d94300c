#pragma once

#include <ATen/core/Tensor.h>

#include <initializer_list>

// Checks of arguments. Each throws an error that begins with `op` and names the requirement and the value.
namespace isoloss::ops {

enum class Kind {
  kReal,
  kKernelReal,  // float32, bfloat16 or float16
  kIds,
  kLabels,  // int64
  kMask,
};

struct Argument {
  const char* name;
  const at::Tensor& tensor;
  Kind kind = Kind::kReal;
};

// That it is defined, dense and of its kind.
void check_kind(const char* op, const Argument& argument);

void check_same_device(const char* op, const Argument& argument, const Argument& first);

// That all are of their kinds, and have the shape and the device of the first.
void check_alike(const char* op, std::initializer_list<Argument> arguments);

// That `rows` is [..., V], and that the labels are [...] and on its device. V may be 0.
void check_labelled(const char* op, const Argument& rows, const at::Tensor& labels);

void check_matrix(const char* op, const char* name, const at::Tensor& tensor);

void check_not_negative(const char* op, const char* name, double value);

}  // namespace isoloss::ops
