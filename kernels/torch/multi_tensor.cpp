#include "isoloss/kernels/torch/multi_tensor.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "isoloss/kernels/cpu/multi_tensor.h"
#include "isoloss/kernels/torch/dtype.h"
#include "isoloss/kernels/torch/threads.h"

namespace isoloss::ops {
namespace {

// Tensors are cut at fixed places, whatever the thread count, so that sums are always added in the same order.
class Chunks {
 public:
  explicit Chunks(size_t tensors) {
    chunks_.reserve(tensors);
    starts_.reserve(tensors);
  }

  // Takes a pair if the kernels can handle it.
  bool add(const at::Tensor& destination, const at::Tensor& source) {
    constexpr int64_t kChunkSize = 16384;
    const auto destination_dtype = kernel_dtype(destination);
    const auto source_dtype = kernel_dtype(source);
    if (!destination_dtype || !source_dtype || !is_one_run(destination) || !is_one_run(source)) return false;
    if (!(destination.is_contiguous() && source.is_contiguous()) && destination.strides() != source.strides()) {
      return false;
    }
    auto* const to = static_cast<std::byte*>(destination.mutable_data_ptr());
    const auto* const from = static_cast<const std::byte*>(source.const_data_ptr());
    for (int64_t first = 0; first < source.numel(); first += kChunkSize) {
      chunks_.push_back({to + first * destination.element_size(), from + first * source.element_size(),
                         std::min(kChunkSize, source.numel() - first), *destination_dtype, *source_dtype});
      starts_.push_back(elements_ + first);
    }
    elements_ += source.numel();
    return true;
  }

  size_t size() const { return chunks_.size(); }

  // Calls body(chunks, index of the first) in each thread. Threads get equal shares of the elements, not of the chunks,
  // since a model has many tiny tensors and a few huge ones.
  template <class Body>
  void in_parallel(const Body& body) const {
    parallel_rows(elements_, 1, [&](int64_t begin, int64_t end) {
      const auto first = std::ranges::lower_bound(starts_, begin) - starts_.begin();
      const auto last = std::ranges::lower_bound(starts_, end) - starts_.begin();
      body(std::span(chunks_).subspan(first, last - first), first);
    });
  }

 private:
  static bool is_one_run(const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_neg() &&
           tensor.is_non_overlapping_and_dense();
  }

  std::vector<kernels::Chunk> chunks_;
  std::vector<int64_t> starts_;  // how many elements come before each chunk
  int64_t elements_ = 0;
};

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

// The sum of squares and the count of non-finite elements, left on the gradient's device.
at::Tensor aten_unscale(const at::Tensor& gradient, double inverse_scale) {
  if (inverse_scale != 1 && gradient.layout() == at::kStrided) {
    aten_scale_accumulate(gradient, gradient, inverse_scale, false);
  } else if (inverse_scale != 1) {
    gradient.mul_(inverse_scale);
  }
  const at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : gradient;
  const at::Tensor magnitudes = values.is_complex() ? values.abs() : values;
  return at::stack({magnitudes.to(at::kDouble).square().sum(), (~values.isfinite()).sum(at::kDouble)});
}

}  // namespace

UnscaleResult unscale_check_norm(at::TensorList gradients, double inverse_scale) {
  TORCH_CHECK_VALUE(std::isfinite(inverse_scale) && inverse_scale > 0,
                    "unscale_check_norm: inverse_scale must be finite and positive, but got ", inverse_scale);
  const c10::AutoGradMode no_grad(false);
  Chunks chunks(gradients.size());
  std::vector<at::Tensor> others;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const at::Tensor& gradient = gradients[i];
    if (!gradient.defined()) continue;
    check_writable("unscale_check_norm", "gradients", i, gradient);
    if (!fits_fp32(inverse_scale) || !chunks.add(gradient, gradient)) others.push_back(gradient);
  }
  for (const at::Tensor& gradient : gradients) {
    if (gradient.defined() && inverse_scale != 1) gradient.unsafeGetTensorImpl()->bump_version();
  }

  std::vector<double> sums(chunks.size());
  chunks.in_parallel([&](std::span<const kernels::Chunk> some, ptrdiff_t first) {
    kernels::cpu::unscale_check_norm(some, static_cast<float>(inverse_scale), sums.data() + first);
  });
  const double sum = std::accumulate(sums.begin(), sums.end(), 0.0);
  if (others.empty()) return {.non_finite = !std::isfinite(sum), .sum_of_squares = sum};

  // Added up on the device, so that the host waits for it only once.
  at::Tensor totals = at::zeros({2}, at::TensorOptions(others.front().device()).dtype(at::kDouble));
  for (const at::Tensor& gradient : others) totals += aten_unscale(gradient, inverse_scale).to(totals.device());
  totals = totals.cpu();
  return {.non_finite = !std::isfinite(sum) || totals[1].item<double>() > 0,
          .sum_of_squares = sum + totals[0].item<double>()};
}

void scale_accumulate(at::TensorList destinations, at::TensorList sources, double scale, bool accumulate) {
  TORCH_CHECK_VALUE(destinations.size() == sources.size(), "scale_accumulate: the lists must be equally long, but got ",
                    destinations.size(), " destinations and ", sources.size(), " sources");
  TORCH_CHECK_VALUE(std::isfinite(scale), "scale_accumulate: scale must be finite, but got ", scale);
  const c10::AutoGradMode no_grad(false);
  Chunks chunks(sources.size());
  std::vector<size_t> others;
  for (size_t i = 0; i < sources.size(); ++i) {
    check_pair(i, destinations[i], sources[i]);
    if (!fits_fp32(scale) || !chunks.add(destinations[i], sources[i])) others.push_back(i);
  }
  // A graph that saved a destination must raise in its backward pass, not use the new values.
  for (const at::Tensor& destination : destinations) destination.unsafeGetTensorImpl()->bump_version();

  chunks.in_parallel([&](std::span<const kernels::Chunk> some, ptrdiff_t) {
    kernels::cpu::scale_accumulate(some, static_cast<float>(scale), accumulate);
  });
  for (const size_t i : others) aten_scale_accumulate(destinations[i], sources[i], scale, accumulate);
}

}  // namespace isoloss::ops
