#include "isoloss/kernels/torch/multi_tensor.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <cmath>
#include <cstddef>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "isoloss/kernels/torch/checks.h"
#include "isoloss/kernels/torch/devices.h"
#include "isoloss/kernels/torch/dtype.h"
#include "isoloss/kernels/torch/overlap.h"

namespace isoloss::ops {
namespace {

using RunsByDevice = std::unordered_map<at::Device, std::vector<kernels::Run>>;

bool is_one_run(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_neg() && tensor.is_non_overlapping_and_dense();
}

// Takes a pair if the kernels can handle it.
bool add_run(RunsByDevice& runs, const at::Tensor& destination, const at::Tensor& source) {
  const auto destination_dtype = kernel_dtype(destination);
  const auto source_dtype = kernel_dtype(source);
  if (!destination_dtype || !source_dtype || !has_kernels(source.device())) return false;
  if (!is_one_run(destination) || !is_one_run(source)) return false;
  if (!(destination.is_contiguous() && source.is_contiguous()) && destination.strides() != source.strides()) {
    return false;
  }
  runs[source.device()].push_back(
      {destination.mutable_data_ptr(), source.const_data_ptr(), source.numel(), *destination_dtype, *source_dtype});
  return true;
}

bool fits_fp32(double factor) { return factor == 0 || std::isnormal(static_cast<float>(factor)); }

void check_writable(const char* op, const char* list, size_t index, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.is_floating_point() || tensor.is_complex(), op, ": ", list, " must be floating point, but ",
                   list, "[", index, "] is ", tensor.scalar_type());
  TORCH_CHECK_VALUE(tensor.layout() != at::kStrided || at::has_internal_overlap(tensor) != at::MemOverlap::Yes, op,
                    ": ", list, " must not overlap themselves, but ", list, "[", index, "] has the strides ",
                    tensor.strides());
}

void check_pair(size_t i, const at::Tensor& destination, const at::Tensor& source) {
  TORCH_CHECK_VALUE(destination.defined() && source.defined(), "scale_accumulate: tensors must be defined, but ",
                    source.defined() ? "destinations[" : "sources[", i, "] is not");
  check_writable("scale_accumulate", "destinations", i, destination);
  TORCH_CHECK_VALUE(destination.layout() == at::kStrided, "scale_accumulate: destinations must be dense, but ",
                    "destinations[", i, "] is ", destination.layout());
  TORCH_CHECK_VALUE(has_distinct_elements(destination), "scale_accumulate: destinations must not overlap themselves, ",
                    "but destinations[", i, "] has the strides ", destination.strides());
  TORCH_CHECK_VALUE(source.sizes() == destination.sizes(), "scale_accumulate: sources[", i, "] must have the shape ",
                    destination.sizes(), " of its destination, but got ", source.sizes());
  TORCH_CHECK_VALUE(source.device() == destination.device(), "scale_accumulate: sources[", i, "] must be on ",
                    destination.device(), " with its destination, but got ", source.device());
  TORCH_CHECK_TYPE(destination.is_complex() || !source.is_complex(), "scale_accumulate: sources[", i,
                   "] must be real like its destination, but got ", source.scalar_type());
}

void aten_scale_accumulate(const at::Tensor& destination, const at::Tensor& source, double scale, bool accumulate) {
  const at::ScalarType dtype = at::promote_types(at::promote_types(destination.scalar_type(), source.scalar_type()),
                                                 fits_fp32(scale) ? at::kFloat : at::kDouble);
  const at::Tensor dense = source.layout() == at::kStrided ? source : source.to_dense();
  if (accumulate && destination.scalar_type() == dtype) {
    destination.add_(dense, scale);
  } else {
    destination.copy_(accumulate ? destination.to(dtype).add_(dense, scale) : dense.to(dtype) * scale);
  }
}

StoredUnscaleResult aten_unscale(const at::Tensor& gradient, double known, const at::Tensor& stored) {
  const at::Tensor elements = stored_elements(gradient);
  if (stored.defined()) {
    elements.mul_(stored.reshape({}));
  } else if (known != 1) {
    aten_scale_accumulate(elements, elements, known, false);
  }
  const at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : elements;
  const at::Tensor magnitudes = values.is_complex() ? values.abs() : values;
  return {~values.isfinite().all(), magnitudes.to(at::kDouble).square().sum()};
}

StoredUnscaleResult kernel_unscale(at::Device where, const std::vector<kernels::Run>& runs, kernels::Factor factor) {
  const OnDevice device("unscale_check_norm", where);
  int64_t chunks = 0;
  for (const kernels::Run& run : runs) chunks += kernels::chunks_in(run.size);
  const at::Tensor sum = at::empty({}, at::device(where).dtype(at::kDouble));
  const at::Tensor scratch = at::empty({chunks}, sum.options());
  device->multi_tensor.unscale_check_norm(runs, factor, scratch.mutable_data_ptr<double>(),
                                          sum.mutable_data_ptr<double>(), device.queue());
  return {~sum.lt(INFINITY), sum};
}

// The factor is `stored` if that is defined. The result is added up on a device, so that the host waits only once.
StoredUnscaleResult unscale_apart(at::TensorList gradients, double known, const at::Tensor& stored) {
  RunsByDevice runs;
  std::vector<at::Tensor> others;
  for (const at::Tensor& gradient : gradients) {
    if (!fits_fp32(known) || !add_run(runs, gradient, gradient)) others.push_back(gradient);
  }

  StoredUnscaleResult total;
  const auto add = [&](const StoredUnscaleResult& part) {
    if (!total.non_finite.defined()) return void(total = part);
    total.non_finite |= part.non_finite.to(total.non_finite.device());
    total.sum_of_squares += part.sum_of_squares.to(total.non_finite.device());
  };
  const kernels::Factor factor{static_cast<float>(known), stored.defined() ? stored.const_data_ptr<float>() : nullptr};
  for (const auto& [device, some] : runs) add(kernel_unscale(device, some, factor));
  for (const at::Tensor& gradient : others) add(aten_unscale(gradient, known, stored));
  if (total.non_finite.defined()) return total;
  const at::Tensor zero = at::zeros({}, at::device(stored.defined() ? stored.device() : at::kCPU).dtype(at::kDouble));
  return {zero.to(at::kBool), zero};
}

// Without the undefined ones.
std::vector<at::Tensor> checked_gradients(at::TensorList gradients, const at::Tensor& stored) {
  std::vector<at::Tensor> present;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const at::Tensor& gradient = gradients[i];
    if (!gradient.defined()) continue;
    check_writable("unscale_check_norm", "gradients", i, stored_elements(gradient));
    if (stored.defined()) check_same_device("unscale_check_norm", {"gradients", gradient}, {"inverse_scale", stored});
    present.push_back(gradient);
  }
  return present;
}

// Gradients that share memory are unscaled as copies and written back, so a shared element is multiplied once.
StoredUnscaleResult unscale(at::TensorList gradients, double known, const at::Tensor& stored) {
  const c10::AutoGradMode no_grad(false);
  std::vector<at::Tensor> apart = checked_gradients(gradients, stored);
  if (known == 1 && !stored.defined()) return unscale_apart(apart, known, stored);

  apart.push_back(stored);
  const std::vector<bool> overlaps = may_overlap_another(apart);
  apart.pop_back();
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  for (size_t i = 0; i < apart.size(); ++i) {
    const at::Tensor elements = stored_elements(apart[i]);
    if (!overlaps[i] && has_distinct_elements(elements)) continue;
    for (const auto& [other, copy] : copies) {
      TORCH_CHECK_TYPE(other.scalar_type() == elements.scalar_type() || !may_overlap(other, elements),
                       "unscale_check_norm: gradients that share memory must have one dtype, but are ",
                       other.scalar_type(), " and ", elements.scalar_type());
    }
    apart[i] = apart[i].clone();
    copies.emplace_back(elements, stored_elements(apart[i]));
  }
  for (const at::Tensor& gradient : gradients) {
    if (gradient.defined()) gradient.unsafeGetTensorImpl()->bump_version();
  }
  StoredUnscaleResult result = unscale_apart(apart, known, stored);
  for (const auto& [elements, copy] : copies) elements.copy_(copy);
  return result;
}

void check_number(const char* op, const char* name, const at::Tensor& tensor, at::ScalarType dtype) {
  TORCH_CHECK_VALUE(tensor.defined() && tensor.numel() == 1 && tensor.scalar_type() == dtype, op, ": ", name,
                    " must be one number of the dtype ", dtype, ", but got ", tensor.toString(), tensor.sizes());
}

void check_inverse_scale(double value) {
  TORCH_CHECK_VALUE(std::isfinite(value) && value > 0,
                    "unscale_check_norm: inverse_scale must be finite and positive, but got ", value);
}

std::tuple<at::Tensor, at::Tensor> flat_unscale(at::TensorList gradients, const at::Tensor& inverse_scale) {
  const auto [non_finite, sum_of_squares] = unscale_check_norm(gradients, inverse_scale);
  return {non_finite, sum_of_squares};
}

}  // namespace

UnscaleResult unscale_check_norm(at::TensorList gradients, double inverse_scale) {
  check_inverse_scale(inverse_scale);
  const auto [non_finite, sum_of_squares] = unscale(gradients, inverse_scale, {});
  return {non_finite.item<bool>(), sum_of_squares.item<double>()};
}

StoredUnscaleResult unscale_check_norm(at::TensorList gradients, const at::Tensor& inverse_scale) {
  check_number("unscale_check_norm", "inverse_scale", inverse_scale, at::kFloat);
  if (inverse_scale.is_cpu()) check_inverse_scale(inverse_scale.item<double>());
  return unscale(gradients, 1, inverse_scale);
}

void update_scale(const at::Tensor& scale, const at::Tensor& clean_steps, const at::Tensor& non_finite,
                  double growth_factor, double backoff_factor, int64_t growth_interval) {
  constexpr const char* kOp = "update_scale";
  check_number(kOp, "scale", scale, at::kFloat);
  check_number(kOp, "clean_steps", clean_steps, at::kInt);
  check_number(kOp, "non_finite", non_finite, at::kBool);
  check_same_device(kOp, {"clean_steps", clean_steps}, {"scale", scale});
  check_same_device(kOp, {"non_finite", non_finite}, {"scale", scale});
  TORCH_CHECK_VALUE(
      growth_factor >= 1 && backoff_factor > 0 && backoff_factor <= 1 && growth_interval > 0, kOp,
      ": growth_factor must be at least 1, backoff_factor in (0, 1] and growth_interval positive, but got ",
      growth_factor, ", ", backoff_factor, " and ", growth_interval);
  TORCH_CHECK_VALUE(!may_overlap(scale, clean_steps), kOp, ": scale and clean_steps must not share memory");
  const OnDevice device(kOp, scale.device());
  scale.unsafeGetTensorImpl()->bump_version();
  clean_steps.unsafeGetTensorImpl()->bump_version();
  device->multi_tensor.update_scale({scale.mutable_data_ptr<float>(), clean_steps.mutable_data_ptr<int32_t>(),
                                     non_finite.const_data_ptr<bool>(), growth_factor, backoff_factor, growth_interval},
                                    device.queue());
}

void scale_accumulate(at::TensorList destinations, at::TensorList sources, double scale, bool accumulate) {
  TORCH_CHECK_VALUE(destinations.size() == sources.size(), "scale_accumulate: the lists must be equally long, but got ",
                    destinations.size(), " destinations and ", sources.size(), " sources");
  TORCH_CHECK_VALUE(std::isfinite(scale), "scale_accumulate: scale must be finite, but got ", scale);
  const c10::AutoGradMode no_grad(false);
  std::vector<at::Tensor> all = destinations.vec();
  for (size_t i = 0; i < sources.size(); ++i) {
    check_pair(i, destinations[i], sources[i]);
    all.push_back(is_same_view(destinations[i], sources[i]) ? at::Tensor() : sources[i]);
  }
  const std::vector<bool> overlaps = may_overlap_another(all);
  RunsByDevice runs;
  std::vector<std::pair<at::Tensor, at::Tensor>> others;
  for (size_t i = 0; i < sources.size(); ++i) {
    // The kernels work on all pairs at once. Pairs that share memory go in turn, from what their sources hold now.
    if (overlaps[i] || overlaps[sources.size() + i]) {
      others.emplace_back(destinations[i], sources[i].clone());
    } else if (!fits_fp32(scale) || !add_run(runs, destinations[i], sources[i])) {
      others.emplace_back(destinations[i], sources[i]);
    }
  }
  // A graph that saved a destination must raise in its backward pass, not use the new values.
  for (const at::Tensor& destination : destinations) destination.unsafeGetTensorImpl()->bump_version();

  for (const auto& [where, some] : runs) {
    const OnDevice device("scale_accumulate", where);
    device->multi_tensor.scale_accumulate(some, {static_cast<float>(scale)}, accumulate, device.queue());
  }
  for (const auto& [destination, source] : others) aten_scale_accumulate(destination, source, scale, accumulate);
}

TORCH_LIBRARY_FRAGMENT(isoloss, library) {
  const auto define = [&](const char* name, const char* signature, auto function) {
    library.def(c10::str(name, signature).c_str());
    library.impl(name, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
    library.impl(name, torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  };
  define("unscale_check_norm", "(Tensor(a!)[] gradients, Tensor inverse_scale) -> (Tensor, Tensor)", &flat_unscale);
  define("scale_accumulate", "(Tensor(a!)[] destinations, Tensor[] sources, float scale, bool accumulate) -> ()",
         &scale_accumulate);
  define("update_scale",
         "(Tensor(a!) scale, Tensor(b!) clean_steps, Tensor non_finite, float growth_factor, float backoff_factor, "
         "int growth_interval) -> ()",
         &update_scale);
}

}  // namespace isoloss::ops
