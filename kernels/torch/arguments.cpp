#include "isoloss/kernels/torch/arguments.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "isoloss/kernels/cross_entropy_math.h"
#include "isoloss/kernels/torch/checks.h"

namespace isoloss::ops {
namespace {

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

// Returns the number of targets.
int64_t check_labels(const char* op, const at::Tensor& labels, int64_t vocab_size, const CrossEntropyOptions& options) {
  const at::Tensor dense = labels.contiguous();
  const int64_t* values = dense.const_data_ptr<int64_t>();
  const int64_t rows = dense.numel();
  const int64_t length = options.shift ? dense.size(-1) : rows;
  int64_t count = 0;
  for (int64_t start = 0; start < rows; start += length) {
    for (int64_t i = start + options.shift; i < start + length; ++i) {
      if (values[i] == options.ignore_index) continue;
      TORCH_CHECK_INDEX(0 <= values[i] && values[i] < vocab_size, op, ": labels must be in [0, ", vocab_size,
                        ") or equal ", options.ignore_index, ", but labels", position(i, dense.sizes()), " is ",
                        values[i]);
      ++count;
    }
  }
  return count;
}

// `targets` is 0 where their number is not known.
void check_normalizer(const char* op, const at::Tensor& labels, int64_t targets, const CrossEntropyOptions& options) {
  const at::Tensor& normalizer = *options.normalizer;
  TORCH_CHECK_VALUE(options.reduction == Reduction::kMean, op, ": normalizer needs the reduction mean, but got ",
                    options.reduction == Reduction::kSum ? "sum" : "none");
  TORCH_CHECK_VALUE(normalizer.numel() == 1, op, ": normalizer must be one number, but got the shape ",
                    normalizer.sizes());
  if (!normalizer.is_cpu()) return check_same_device(op, {"normalizer", normalizer}, {"labels", labels});
  const auto value = normalizer.item<double>();
  TORCH_CHECK_VALUE(kernels::is_valid_normalizer(value, targets > 0), op,
                    ": normalizer must be finite and positive, or 0 with no target, but it is ", value,
                    labels.is_cpu() ? c10::str(" with ", targets, " targets") : "");
}

}  // namespace

void check_options(const char* op, const at::Tensor& labels, int64_t vocab_size, const CrossEntropyOptions& options) {
  TORCH_CHECK_VALUE(!options.shift || labels.dim() > 0, op,
                    ": shift needs labels of the shape [..., T], but got a scalar");
  TORCH_CHECK_VALUE(options.label_smoothing >= 0 && options.label_smoothing <= 1, op,
                    ": label_smoothing must be in [0, 1], but got ", options.label_smoothing);
  TORCH_CHECK_VALUE(options.z_loss >= 0 && std::isfinite(static_cast<float>(options.z_loss)), op,
                    ": z_loss must be finite and at least 0, but got ", options.z_loss);
  const double softcap = options.softcap.value_or(1);
  TORCH_CHECK_VALUE(softcap > 0 && std::isnormal(static_cast<float>(softcap)), op,
                    ": softcap must be finite and positive, but got ", softcap);
  if (options.weight) {
    check_kind(op, {"weight", *options.weight});
    check_same_device(op, {"weight", *options.weight}, {"labels", labels});
    TORCH_CHECK_VALUE(options.weight->dim() == 1 && options.weight->size(0) == vocab_size, op,
                      ": weight must have the shape [", vocab_size, "], but got ", options.weight->sizes());
  }
  const int64_t targets = labels.is_cpu() ? check_labels(op, labels, vocab_size, options) : 0;
  if (options.normalizer) check_normalizer(op, labels, targets, options);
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

void check_out(const char* op, const at::Tensor& logits, const at::Tensor& out) {
  check_kind(op, {"out", out});
  check_same_device(op, {"out", out}, {"logits", logits});
  TORCH_CHECK_TYPE(out.scalar_type() == logits.scalar_type(), op, ": out must have the logits' dtype ",
                   logits.scalar_type(), ", but got ", out.scalar_type());
  TORCH_CHECK_VALUE(out.sizes() == logits.sizes(), op, ": out must have the logits' shape ", logits.sizes(),
                    ", but got ", out.sizes());
  TORCH_CHECK_VALUE(!out.is_neg(), op, ": out must not be a negated view");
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

}  // namespace isoloss::ops
