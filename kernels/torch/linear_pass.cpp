#include "isoloss/kernels/torch/linear_pass.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "isoloss/kernels/torch/checks.h"
#include "isoloss/kernels/torch/huge_pages.h"
#include "isoloss/kernels/torch/multi_tensor.h"
#include "isoloss/kernels/torch/steps.h"

namespace isoloss::ops {
namespace {

using at::Tensor;

constexpr const char* kOp = "linear_cross_entropy";

void check_head(const Tensor& hidden, const Tensor& weight, const std::optional<Tensor>& bias, at::ScalarType product) {
  const auto check_part = [&](const Argument& part) {
    check_kind(kOp, part);
    check_same_device(kOp, part, {"hidden", hidden});
    TORCH_CHECK_TYPE(part.tensor.scalar_type() == hidden.scalar_type(), kOp, ": ", part.name, " must be ",
                     hidden.scalar_type(), " like hidden, but got ", part.tensor.scalar_type());
  };
  check_part({"head_weight", weight});
  TORCH_CHECK_VALUE(weight.dim() == 2 && weight.size(0) > 0 && weight.size(1) == hidden.size(-1), kOp,
                    ": head_weight must have the shape [V, ", hidden.size(-1), "] with V > 0, but got ",
                    weight.sizes());
  TORCH_CHECK_TYPE(product == at::kFloat || product == hidden.scalar_type(), kOp, ": product_dtype must be Float or ",
                   hidden.scalar_type(), ", but got ", product);
  if (!bias) return;
  check_part({"bias", *bias});
  TORCH_CHECK_VALUE(bias->dim() == 1 && bias->size(0) == weight.size(0), kOp, ": bias must have the shape [",
                    weight.size(0), "], but got ", bias->sizes());
}

// Each chunk streams the whole head and its gradient through memory, so chunks are as long as the budget allows, and
// all about equal.
int64_t rows_in_chunk(int64_t rows, int64_t row_bytes, int64_t most) {
  constexpr int64_t kMebibyte = 1 << 20;
  if (most == 0) {
    most = std::max<int64_t>(64, std::clamp((rows + 3) / 4 * row_bytes, 8 * kMebibyte, 256 * kMebibyte) / row_bytes);
  }
  const int64_t chunks = std::max<int64_t>(1, (rows + most - 1) / most);
  return (rows + chunks - 1) / chunks;
}

// The head's products. Whatever must change its dtype does so a tile of classes at a time, never as a whole.
class Head {
 public:
  Head(const Tensor& weight, const std::optional<Tensor>& bias, at::ScalarType product)
      : weight_(weight), bias_(bias ? bias->to(product) : Tensor()), product_(product) {}

  void logits(const Tensor& hidden, const Tensor& out) const {
    each_tile(converts(), [&](int64_t first, int64_t count) {
      Tensor part = out.narrow(1, first, count);
      if (bias_.defined()) {
        at::addmm_out(part, bias_.narrow(0, first, count), hidden, tile(first, count).t());
      } else {
        at::mm_out(part, hidden, tile(first, count).t());
      }
    });
  }

  Tensor hidden_gradient(const Tensor& gradient) const {
    if (has_wide_products()) return at::mm(gradient, weight_, at::kFloat);
    if (!converts()) return gradient.mm(weight_).to(at::kFloat);
    const Tensor sum = at::zeros({gradient.size(0), weight_.size(1)}, gradient.options());
    each_tile(true, [&](int64_t first, int64_t n) { sum.addmm_(gradient.narrow(1, first, n), tile(first, n)); });
    return sum;
  }

  void add_weight_gradient(const Tensor& gradient, const Tensor& hidden, Tensor sum) const {
    if (product_ == at::kFloat) return void(sum.addmm_(gradient.t(), hidden));
    if (has_wide_products()) return void(at::addmm_out(sum, sum, gradient.t(), hidden, at::kFloat));
    each_tile(true, [&](int64_t first, int64_t count) {
      scale_accumulate({sum.narrow(0, first, count)}, {gradient.narrow(1, first, count).t().mm(hidden)}, 1, true);
    });
  }

  void add_bias_gradient(const Tensor& gradient, const Tensor& sum) const {
    each_tile(product_ != at::kFloat && !has_wide_products(), [&](int64_t first, int64_t count) {
      sum.narrow(0, first, count).add_(gradient.narrow(1, first, count).sum(0, false, at::kFloat));
    });
  }

 private:
  bool converts() const { return weight_.scalar_type() != product_; }
  // On a GPU, a product or a sum of 16-bit numbers can be fp32 without a copy.
  bool has_wide_products() const { return weight_.is_cuda() && product_ != at::kFloat; }
  Tensor tile(int64_t first, int64_t count) const { return weight_.narrow(0, first, count).to(product_); }

  template <class Body>
  void each_tile(bool tiled, const Body& body) const {
    constexpr int64_t kTile = 4096;
    const int64_t classes = weight_.size(0);
    const int64_t step = tiled ? kTile : classes;
    for (int64_t first = 0; first < classes; first += step) body(first, std::min(step, classes - first));
  }

  Tensor weight_;
  Tensor bias_;
  at::ScalarType product_;
};

}  // namespace

std::tuple<Tensor, Tensor, Tensor, Tensor> linear_pass(const Tensor& hidden, const Tensor& head_weight,
                                                       const Tensor& labels, const std::optional<Tensor>& bias,
                                                       const std::optional<Tensor>& upstream,
                                                       std::array<bool, 3> wanted, int64_t chunk_rows,
                                                       at::ScalarType product_dtype,
                                                       const CrossEntropyOptions& options) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  check_labelled(kOp, {"hidden", hidden, Kind::kKernelReal}, labels);
  check_head(hidden, head_weight, bias, product_dtype);
  check_not_negative(kOp, "chunk_rows", static_cast<double>(chunk_rows));
  const int64_t classes = head_weight.size(0);
  const Steps steps(kOp, labels, classes, options);
  const Head head(head_weight, bias, product_dtype);

  // Dropping the ignored rows needs their number, which only a CPU knows without waiting.
  const Tensor kept = steps.asynchronous() ? at::arange(labels.numel(), labels.options())
                                           : steps.targets().ne(kernels::kIgnoredRow).nonzero().flatten();
  const Tensor all_hidden = hidden.reshape({labels.numel(), hidden.size(-1)});
  const Tensor all_upstream = upstream ? steps.upstream_of_rows(*upstream) : Tensor();
  const Tensor all_stats = steps.empty_stats(labels.numel());
  const auto zeros_if = [&](bool needed, at::IntArrayRef shape) {
    return empty_on_huge_pages(needed ? shape : at::IntArrayRef(int64_t{0}), all_stats.options()).zero_();
  };
  const Tensor of_hidden = zeros_if(wanted[0], hidden.sizes());
  const Tensor of_weight = zeros_if(wanted[1], head_weight.sizes());
  const Tensor of_bias = zeros_if(wanted[2], {classes});

  const int64_t step = rows_in_chunk(kept.numel(), classes * int64_t(c10::elementSize(product_dtype)), chunk_rows);
  // cuBLAS has its fast products only for rows that start at multiples of 16 bytes.
  const int64_t stride = steps.asynchronous() ? (classes + 63) / 64 * 64 : classes;
  const Tensor buffer =
      empty_on_huge_pages({step, stride}, hidden.options().dtype(product_dtype)).narrow(1, 0, classes);
  for (int64_t first = 0; first < kept.numel(); first += step) {
    const Tensor index = kept.slice(0, first, first + step);
    const Rows rows{buffer.narrow(0, 0, index.numel()), steps.targets().index_select(0, index),
                    steps.empty_stats(index.numel())};
    const Tensor chunk = all_hidden.index_select(0, index).to(product_dtype);
    // NaN in an ignored row must not reach the head's gradient.
    if (steps.asynchronous()) chunk.masked_fill_(rows.targets.eq(kernels::kIgnoredRow).unsqueeze(1), 0);
    head.logits(chunk, rows.logits);
    if (wanted == std::array<bool, 3>{}) {
      steps.row_stats(rows);
    } else {
      const bool per_row = upstream && all_upstream.dim() > 0;
      steps.fused(rows, {.out = rows.logits, .upstream = per_row ? all_upstream.index_select(0, index) : all_upstream});
    }
    all_stats.index_copy_(0, index, rows.stats);
    if (wanted[0]) of_hidden.view(all_hidden.sizes()).index_copy_(0, index, head.hidden_gradient(rows.logits));
    if (wanted[1]) head.add_weight_gradient(rows.logits, chunk, of_weight);
    if (wanted[2]) head.add_bias_gradient(rows.logits, of_bias);
  }
  return {steps.finish(all_stats), of_hidden, of_weight, of_bias};
}

}  // namespace isoloss::ops
