#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

// Which tensors share memory. A kernel reads and writes in any order, so what it writes must lie apart from all else.
// The answers come from addresses alone, and may be "yes" for views that only interleave.
namespace isoloss::ops {

bool has_distinct_elements(const at::Tensor& tensor);

// The tensor itself, or the values of a sparse one.
at::Tensor stored_elements(const at::Tensor& tensor);

bool may_overlap(const at::Tensor& a, const at::Tensor& b);

// For each tensor, whether it may overlap another of the list. An undefined one overlaps nothing.
std::vector<bool> may_overlap_another(at::TensorList tensors);

// Whether each element of one is the same element of the other.
bool is_same_view(const at::Tensor& a, const at::Tensor& b);

// `input`, or a copy of it if writing to `out` could change it.
inline at::Tensor apart_from(const at::Tensor& out, const at::Tensor& input) {
  return may_overlap(out, input) ? input.clone() : input;
}

}  // namespace isoloss::ops
