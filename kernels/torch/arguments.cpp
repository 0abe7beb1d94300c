#include "isoloss/kernels/torch/arguments.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <cmath>
#include <string>
#include <vector>

#include "isoloss/kernels/cross_entropy_math.h"
#include "isoloss/kernels/torch/checks.h"
#include "isoloss/kernels/torch/overlap.h"

namespace isoloss::ops {
namespace {

std::string position(int64_t flat_index, at::IntArrayRef sizes) {
  std::vector<int64_t> index(sizes.size());
  for (size_t dim = sizes.size(); dim-- > 0; flat_index /= sizes[dim]) index[dim] = flat_index % sizes[dim];
  return c10::str(at::IntArrayRef(index));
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

double weight_of_targets(const at::Tensor& labels, const CrossEntropyOptions& options) {
  const at::Tensor predicted = options.shift ? labels.slice(-1, 1) : labels;
  const at::Tensor targets = predicted.masked_select(predicted.ne(options.ignore_index));
  return options.weight->to(at::kFloat).take(targets).sum(at::kDouble).item<double>();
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
  const bool weighs = targets > 0 && (value != 0 || !options.weight || weight_of_targets(labels, options) != 0);
  TORCH_CHECK_VALUE(kernels::is_valid_normalizer(value, weighs), op,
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
  TORCH_CHECK_VALUE(is_same_view(out, logits) || !may_overlap(out, logits), op,
                    ": out must be the logits or lie apart from them, but overlaps them with the strides ",
                    out.strides(), " and the offset ", out.storage_offset());
}

}  // namespace isoloss::ops
