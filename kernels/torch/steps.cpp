#include "isoloss/kernels/torch/steps.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <optional>

#include "isoloss/kernels/torch/arguments.h"
#include "isoloss/kernels/torch/dtype.h"

namespace isoloss::ops {
namespace {

static_assert(sizeof(kernels::RowStats) == 4 * sizeof(float) && sizeof(kernels::Totals) == 2 * sizeof(double));

std::optional<kernels::Layout> row_starts(const at::Tensor& tensor) {
  kernels::Layout layout;
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    if (!layout.append(tensor.size(dim), tensor.stride(dim))) return std::nullopt;
  }
  return layout;
}

template <class Void>
kernels::StridedRows<Void> rows_of(const at::Tensor& tensor, Void* data) {
  return {data, *row_starts(tensor), tensor.size(-1), tensor.stride(-1)};
}

// A number on the CPU reaches a GPU as the argument of a kernel, which waits for nothing.
at::Tensor as_double_on(const at::Tensor& number, at::Device device) {
  return number.device() == device ? number.to(at::kDouble)
                                   : at::full({}, number.item<double>(), at::device(device).dtype(at::kDouble));
}

}  // namespace

Steps::Steps(const char* op, const at::Tensor& labels, int64_t vocab_size, const CrossEntropyOptions& options)
    : op_(op),
      device_(op, labels.device()),
      shape_(labels.sizes().vec()),
      shift_(options.shift),
      reduce_(options.reduction != Reduction::kNone) {
  check_options(op, labels, vocab_size, options);
  TORCH_CHECK_VALUE(!options.normalizer || options.normalizer->device() == labels.device() || !device_.is_capturing(),
                    op, ": in a CUDA graph, normalizer must be on ", labels.device(),
                    ", but it is on the CPU, where no replay would see a new value");
  if (options.weight) weight_ = options.weight->to(at::kFloat).contiguous();
  objective_ = {.vocab_size = vocab_size,
                .weight = options.weight ? weight_.const_data_ptr<float>() : nullptr,
                .label_smoothing = static_cast<float>(options.label_smoothing),
                .z_loss = static_cast<float>(options.z_loss),
                .softcap = static_cast<float>(options.softcap.value_or(0))};
  const at::Tensor dense = labels.contiguous();
  const at::Tensor normalizer = options.normalizer ? as_double_on(*options.normalizer, labels.device()) : at::Tensor();
  targets_ = at::empty({labels.numel()}, labels.options());
  totals_ = at::empty({2}, labels.options().dtype(at::kDouble));
  device_->targets.targets({.objective = objective_,
                            .labels = dense.const_data_ptr<int64_t>(),
                            .rows = labels.numel(),
                            .shifted_length = shift_ ? shape_.back() : 0,
                            .ignore_index = options.ignore_index,
                            .mean = options.reduction == Reduction::kMean,
                            .normalizer = options.normalizer ? normalizer.const_data_ptr<double>() : nullptr,
                            .targets = targets_.mutable_data_ptr<int64_t>(),
                            .totals = static_cast<kernels::Totals*>(totals_.mutable_data_ptr())},
                           device_.queue());
}

at::Tensor Steps::empty_stats(int64_t rows) const { return at::empty({rows, 4}, targets_.options().dtype(at::kFloat)); }

at::Tensor Steps::upstream_of_rows(const at::Tensor& upstream) const {
  std::vector<int64_t> shape = reduce_ ? std::vector<int64_t>() : shape_;
  const bool pads = !reduce_ && shift_ && shape.back() > 0;
  if (pads) --shape.back();
  TORCH_CHECK_VALUE(
      upstream.scalar_type() == at::kFloat && upstream.sizes().equals(shape) && upstream.device() == targets_.device(),
      op_, ": the upstream gradient must be float32 of the loss's shape and device, but got ", upstream.toString(),
      upstream.sizes());
  return reduce_ ? upstream : (pads ? at::constant_pad_nd(upstream, {0, 1}) : upstream).reshape({-1});
}

void Steps::run(RowKernel kernel, const Rows& rows, const Gradient& gradient) const {
  // A copy stands in for a tensor with more dimensions than a Layout holds.
  const at::Tensor logits = row_starts(rows.logits) ? rows.logits : rows.logits.contiguous();
  kernels::RowArgs args{.objective = objective_,
                        .dtype = *kernel_dtype(logits),
                        .logits = rows_of(logits, logits.const_data_ptr()),
                        .rows = rows.targets.numel(),
                        .first_class = rows.first_class,
                        .targets = rows.targets.const_data_ptr<int64_t>(),
                        .totals = static_cast<const kernels::Totals*>(totals_.const_data_ptr()),
                        .stats = static_cast<kernels::RowStats*>(rows.stats.mutable_data_ptr()),
                        .scale = gradient.scale};
  if (!gradient.out.defined()) return kernel(args, device_.queue());

  const at::Tensor out = row_starts(gradient.out) ? gradient.out : at::empty(logits.sizes(), logits.options());
  args.out = rows_of(out, out.mutable_data_ptr());
  if (gradient.upstream.defined()) {
    args.upstream = gradient.upstream.const_data_ptr<float>();
    args.upstream_stride = gradient.upstream.dim() == 0 ? 0 : gradient.upstream.stride(0);
  }
  kernel(args, device_.queue());
  if (!out.is_same(gradient.out)) gradient.out.copy_(out);
}

void Steps::row_stats(const Rows& rows) const { run(device_->cross_entropy.row_stats, rows, {}); }

void Steps::gradient(const Rows& rows, const Gradient& gradient) const {
  run(device_->cross_entropy.gradient, rows, gradient);
}

void Steps::fused(const Rows& rows, const Gradient& gradient) const {
  run(device_->cross_entropy.fused, rows, gradient);
}

at::Tensor Steps::finish(const at::Tensor& stats, int64_t shards) const {
  const at::Tensor loss = at::empty(reduce_ ? at::IntArrayRef() : shape_, stats.options());
  device_->targets.finish({.objective = objective_,
                           .rows = targets_.numel(),
                           .shards = shards,
                           .targets = targets_.const_data_ptr<int64_t>(),
                           .totals = static_cast<const kernels::Totals*>(totals_.const_data_ptr()),
                           .stats = static_cast<kernels::RowStats*>(stats.mutable_data_ptr()),
                           .reduce = reduce_,
                           .loss = loss.mutable_data_ptr<float>()},
                          device_.queue());
  return reduce_ || !shift_ ? loss : loss.slice(-1, 0, -1).clone(at::MemoryFormat::Contiguous);
}

}  // namespace isoloss::ops
