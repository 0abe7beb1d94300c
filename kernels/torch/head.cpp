#include "isoloss/kernels/torch/head.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <algorithm>

#include "isoloss/kernels/torch/checks.h"
#include "isoloss/kernels/torch/huge_pages.h"
#include "isoloss/kernels/torch/multi_tensor.h"

namespace isoloss::ops {
namespace {

using at::Tensor;

// Without the instructions, 16-bit products on a CPU are many times slower than fp32 ones.
at::ScalarType fastest_product(const Tensor& hidden) {
  if (!hidden.is_cpu()) return hidden.scalar_type();
#ifdef __x86_64__
  if (hidden.scalar_type() == at::kBFloat16 && __builtin_cpu_supports("avx512bf16")) return at::kBFloat16;
#endif
  return at::kFloat;
}

Tensor autocast(const Tensor& tensor) {
  const c10::DeviceType type = tensor.device().type();
  const bool casts = at::autocast::is_autocast_available(type) && at::autocast::is_autocast_enabled(type) &&
                     tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
  return casts ? tensor.to(at::autocast::get_autocast_dtype(type)) : tensor;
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
class Products {
 public:
  explicit Products(const Head& head)
      : weight_(head.weight), bias_(head.bias ? head.bias->to(head.product) : Tensor()), product_(head.product) {}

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

Head head_of(const char* op, const Tensor& hidden, const Tensor& weight, const std::optional<Tensor>& bias,
             const Tensor& labels, int64_t chunk_rows, std::optional<at::ScalarType> product) {
  for (const Argument& argument :
       {Argument{"hidden", hidden, Kind::kKernelReal}, {"head_weight", weight}, {"labels", labels, Kind::kLabels}}) {
    check_kind(op, argument);
    check_same_device(op, argument, {"hidden", hidden});
  }
  const Tensor cast = autocast(hidden);
  return {cast, autocast(weight), bias ? std::optional(autocast(*bias)) : bias, chunk_rows,
          product.value_or(fastest_product(cast))};
}

Wanted wanted_gradients(const Head& head) {
  if (!at::GradMode::is_enabled()) return {};
  return {head.hidden.requires_grad(), head.weight.requires_grad(), head.bias && head.bias->requires_grad()};
}

void check_head(const char* op, const Head& head, const Tensor& labels) {
  const Tensor& hidden = head.hidden;
  const Tensor& weight = head.weight;
  check_labelled(op, {"hidden", hidden, Kind::kKernelReal}, labels);
  check_not_negative(op, "chunk_rows", static_cast<double>(head.chunk_rows));
  const auto check_part = [&](const Argument& part) {
    check_kind(op, part);
    check_same_device(op, part, {"hidden", hidden});
    TORCH_CHECK_TYPE(part.tensor.scalar_type() == hidden.scalar_type(), op, ": ", part.name, " must be ",
                     hidden.scalar_type(), " like hidden, but got ", part.tensor.scalar_type());
  };
  check_part({"head_weight", weight});
  TORCH_CHECK_VALUE(weight.dim() == 2 && weight.size(0) > 0 && weight.size(1) == hidden.size(-1), op,
                    ": head_weight must have the shape [V, ", hidden.size(-1), "] with V > 0, but got ",
                    weight.sizes());
  TORCH_CHECK_TYPE(head.product == at::kFloat || head.product == hidden.scalar_type(), op,
                   ": product_dtype must be Float or ", hidden.scalar_type(), ", but got ", head.product);
  if (!head.bias) return;
  check_part({"bias", *head.bias});
  TORCH_CHECK_VALUE(head.bias->dim() == 1 && head.bias->size(0) == weight.size(0), op, ": bias must have the shape [",
                    weight.size(0), "], but got ", head.bias->sizes());
}

std::array<Tensor, 3> each_chunk(const Head& head, const Steps& steps, Wanted wanted, const ChunkVisitor& visit) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const int64_t classes = head.weight.size(0);
  const int64_t rows = steps.targets().numel();
  const Products products(head);

  // Dropping the ignored rows needs their number, which only a CPU knows without waiting.
  const Tensor kept = steps.asynchronous() ? at::arange(rows, steps.targets().options())
                                           : steps.targets().ne(kernels::kIgnoredRow).nonzero().flatten();
  const Tensor all_hidden = head.hidden.reshape({rows, head.hidden.size(-1)});
  const auto zeros_if = [&](bool needed, at::IntArrayRef shape) {
    return empty_on_huge_pages(needed ? shape : at::IntArrayRef(int64_t{0}), all_hidden.options().dtype(at::kFloat))
        .zero_();
  };
  const Tensor of_hidden = zeros_if(wanted[0], head.hidden.sizes());
  const Tensor of_weight = zeros_if(wanted[1], head.weight.sizes());
  const Tensor of_bias = zeros_if(wanted[2], {classes});

  const int64_t step = rows_in_chunk(kept.numel(), classes * int64_t(c10::elementSize(head.product)), head.chunk_rows);
  // cuBLAS has its fast products only for rows that start at multiples of 16 bytes.
  const int64_t stride = steps.asynchronous() ? (classes + 63) / 64 * 64 : classes;
  const Tensor buffer =
      empty_on_huge_pages({step, stride}, all_hidden.options().dtype(head.product)).narrow(1, 0, classes);
  for (int64_t first = 0; first < kept.numel(); first += step) {
    const Tensor index = kept.slice(0, first, first + step);
    const Tensor logits = buffer.narrow(0, 0, index.numel());
    const Tensor targets = steps.targets().index_select(0, index);
    const Tensor chunk = all_hidden.index_select(0, index).to(head.product);
    // NaN in an ignored row must not reach the head's gradient.
    if (steps.asynchronous()) chunk.masked_fill_(targets.eq(kernels::kIgnoredRow).unsqueeze(1), 0);
    products.logits(chunk, logits);
    visit(index, logits, targets);
    if (wanted[0]) of_hidden.view(all_hidden.sizes()).index_copy_(0, index, products.hidden_gradient(logits));
    if (wanted[1]) products.add_weight_gradient(logits, chunk, of_weight);
    if (wanted[2]) products.add_bias_gradient(logits, of_bias);
  }
  return {of_hidden, of_weight, of_bias};
}

}  // namespace isoloss::ops
