#include "isoloss/kernels/torch/arguments.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "isoloss/kernels/cross_entropy_args.h"

namespace isoloss::ops {
namespace {

void check_storage(const char* op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.defined(), op, ": ", name, " must be a tensor, but got an undefined one");
  TORCH_CHECK_VALUE(tensor.is_cpu(), op, ": ", name, " must be on the CPU, but got device ", tensor.device());
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, op, ": ", name, " must be dense, but got ", tensor.layout());
}

std::string position(int64_t flat_index, at::IntArrayRef sizes) {
  std::vector<int64_t> index(sizes.size());
  for (size_t dim = sizes.size(); dim-- > 0; flat_index /= sizes[dim]) index[dim] = flat_index % sizes[dim];
  return c10::str(at::IntArrayRef(index));
}

// From the first byte of a tensor with elements to just past its last.
std::pair<uintptr_t, uintptr_t> extent(const at::Tensor& tensor) {
  int64_t elements = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) elements += (tensor.size(dim) - 1) * tensor.stride(dim);
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  return {begin, begin + elements * tensor.element_size()};
}

// True if each stride steps over all that the smaller ones reach. at::has_internal_overlap sees only strides of 0.
bool has_distinct_elements(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) dims.emplace_back(tensor.stride(dim), tensor.size(dim));
  std::ranges::sort(dims);
  int64_t reach = 0;
  for (const auto& [stride, size] : dims) {
    if (size > 1 && stride <= reach) return false;
    reach += (size - 1) * stride;
  }
  return true;
}

double divisor(const char* op, int64_t count, const CrossEntropyOptions& options) {
  if (options.reduction != Reduction::kMean) return 1;
  const double value = options.normalizer ? options.normalizer->item<double>() : static_cast<double>(count);
  if (value == 0 && count == 0) return 1;
  TORCH_CHECK_VALUE(std::isfinite(value) && value > 0, op,
                    ": normalizer must be finite and positive, or 0 with no target, but it is ", value, " with ", count,
                    " targets");
  return value;
}

}  // namespace

void check_arguments(const char* op, const at::Tensor& logits, const at::Tensor& labels,
                     const CrossEntropyOptions& options) {
  check_storage(op, "logits", logits);
  check_storage(op, "labels", labels);
  const at::ScalarType dtype = logits.scalar_type();
  TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf, op,
                   ": logits must be float32, bfloat16 or float16, but got ", dtype);
  TORCH_CHECK_TYPE(labels.scalar_type() == at::kLong, op, ": labels must be int64, but got ", labels.scalar_type());
  TORCH_CHECK_VALUE(logits.dim() > 0 && logits.size(-1) > 0, op,
                    ": logits must have the shape [..., V] with V > 0, but got ", logits.sizes());
  const at::IntArrayRef rows = logits.sizes().slice(0, logits.dim() - 1);
  TORCH_CHECK_VALUE(labels.sizes() == rows, op, ": labels must have the shape ", rows, " to match logits ",
                    logits.sizes(), ", but got ", labels.sizes());
  TORCH_CHECK_VALUE(!options.shift || logits.dim() > 1, op, ": shift needs logits of the shape [..., T, V], but got ",
                    logits.sizes());
  if (!options.normalizer) return;
  check_storage(op, "normalizer", *options.normalizer);
  TORCH_CHECK_VALUE(options.reduction == Reduction::kMean, op, ": normalizer needs the reduction mean, but got ",
                    options.reduction == Reduction::kSum ? "sum" : "none");
  TORCH_CHECK_VALUE(options.normalizer->numel() == 1, op, ": normalizer must be one number, but got the shape ",
                    options.normalizer->sizes());
  TORCH_CHECK_VALUE(!options.normalizer->requires_grad(), op,
                    ": normalizer gets no gradient, but this one requires it; detach it");
}

void check_out(const char* op, const at::Tensor& logits, const at::Tensor& out) {
  check_storage(op, "out", out);
  TORCH_CHECK_TYPE(out.scalar_type() == logits.scalar_type(), op, ": out must have the logits' dtype ",
                   logits.scalar_type(), ", but got ", out.scalar_type());
  TORCH_CHECK_VALUE(out.sizes() == logits.sizes(), op, ": out must have the logits' shape ", logits.sizes(),
                    ", but got ", out.sizes());
  if (out.numel() == 0) return;
  TORCH_CHECK_VALUE(has_distinct_elements(out), op, ": out must not overlap itself, but has the strides ",
                    out.strides());
  const auto [logits_begin, logits_end] = extent(logits);
  const auto [out_begin, out_end] = extent(out);
  const bool same = out_begin == logits_begin && out.strides() == logits.strides();
  TORCH_CHECK_VALUE(same || out_end <= logits_begin || logits_end <= out_begin, op,
                    ": out must be the logits or lie apart from them, but overlaps them with the strides ",
                    out.strides(), " and the offset ", out.storage_offset());
}

Targets read_targets(const char* op, const at::Tensor& labels, int64_t vocab_size, const CrossEntropyOptions& options) {
  const at::Tensor dense = labels.contiguous();
  const int64_t* values = dense.const_data_ptr<int64_t>();
  const int64_t rows = dense.numel();
  const int64_t length = options.shift ? dense.size(-1) : rows;
  const int64_t shift = options.shift ? 1 : 0;
  std::vector<int64_t> classes(rows, kernels::kIgnoredRow);
  int64_t count = 0;
  for (int64_t start = 0; start < rows; start += length) {
    for (int64_t i = start + shift; i < start + length; ++i) {
      if (values[i] == options.ignore_index) continue;
      TORCH_CHECK_INDEX(0 <= values[i] && values[i] < vocab_size, op, ": labels must be in [0, ", vocab_size,
                        ") or equal ", options.ignore_index, ", but labels", position(i, dense.sizes()), " is ",
                        values[i]);
      classes[i - shift] = values[i];
      ++count;
    }
  }
  return {std::move(classes), divisor(op, count, options)};
}

}  // namespace isoloss::ops
