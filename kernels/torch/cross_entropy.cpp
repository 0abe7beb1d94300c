// The ops on logits that the caller holds, whole or as a shard of the vocabulary.
//
// What autograd runs only calls registered ops and reads no size or value, so that torch.compile can trace it.
#include "isoloss/kernels/torch/cross_entropy.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <functional>
#include <numeric>
#include <string>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <tuple>

#include "isoloss/kernels/torch/arguments.h"
#include "isoloss/kernels/torch/checks.h"
#include "isoloss/kernels/torch/huge_pages.h"
#include "isoloss/kernels/torch/options.h"
#include "isoloss/kernels/torch/overlap.h"
#include "isoloss/kernels/torch/steps.h"
#include "isoloss/kernels/torch/vocab_parallel.h"

namespace isoloss::ops {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Options = CrossEntropyOptions;
using TwoTensors = std::tuple<Tensor, Tensor>;
using In = const Tensor&;

// A shard is {its first class, the size of the whole vocabulary}, and empty for logits that are not sharded.
using Shard = at::IntArrayRef;

Steps checked_steps(const char* op, In logits, In labels, Shard shard, const Options& options) {
  check_labelled(op, {"logits", logits, Kind::kKernelReal}, labels);
  // The dispatcher resolves this flag, but a call from C++ may not pass through it.
  TORCH_CHECK_VALUE(!logits.is_neg(), op, ": logits must not be a negated view; call resolve_neg() on them");
  const int64_t width = logits.size(-1);
  TORCH_CHECK_VALUE(!shard.empty() || width > 0, op, ": logits must have the shape [..., V] with V > 0, but got ",
                    logits.sizes());
  TORCH_CHECK_VALUE(shard.empty() || (shard.size() == 2 && shard[0] >= 0 && shard[0] + width <= shard[1]), op,
                    ": a shard must lie in the vocabulary, but has ", width, " classes and the start and total ",
                    shard);
  return {op, labels, shard.empty() ? width : shard[1], options};
}

Rows rows_of(const Steps& steps, In logits, In stats, Shard shard) {
  return {logits, steps.targets(), stats, shard.empty() ? 0 : shard[0]};
}

// The class weights are read while `out` is written. The labels and the normalizer are read before.
Options safe_from(In out, Options options) {
  if (options.weight) options.weight = apart_from(out, *options.weight);
  return options;
}

// [ranks, ...]
Tensor from_all_ranks(c10d::ProcessGroup& group, In mine) {
  std::vector<int64_t> shape = mine.sizes().vec();
  shape.insert(shape.begin(), group.getSize());
  const Tensor all = at::empty(shape, mine.options());
  std::vector<std::vector<Tensor>> outputs{all.unbind()};
  std::vector<Tensor> inputs{mine};
  group.allgather(outputs, inputs)->wait();
  return all;
}

// The loss, and the stats of each whole row.
TwoTensors forward_on(c10d::ProcessGroup* group, In logits, In labels, Shard shard, const Options& options) {
  const char* const op = group ? "vocab_parallel_cross_entropy" : "cross_entropy";
  const Steps steps = checked_steps(op, logits, labels, shard, options);
  const Tensor stats = steps.empty_stats(labels.numel());
  steps.row_stats(rows_of(steps, logits, stats, shard));
  if (!group) return {steps.finish(stats), stats};
  const Tensor all = from_all_ranks(*group, stats);
  const Tensor loss = steps.finish(all, group->getSize());
  return {loss, stats.copy_(all[0])};
}

TwoTensors forward(In logits, In labels, Shard shard, std::string_view group, const Options& options) {
  if (shard.empty()) return forward_on(nullptr, logits, labels, shard, options);
  return forward_on(c10d::resolve_process_group(std::string(group)).get(), logits, labels, shard, options);
}

void write_gradient(In out, In logits, In labels, Shard shard, In stats, In upstream, const Options& options) {
  constexpr const char* kOp = "cross_entropy";
  const Steps steps = checked_steps(kOp, logits, labels, shard, options);
  TORCH_CHECK_VALUE(stats.scalar_type() == at::kFloat && stats.device() == logits.device() &&
                        stats.sizes().equals({labels.numel(), 4}),
                    kOp, ": stats must come from the forward pass, but got ", stats.toString(), stats.sizes());
  // A hook on saved tensors, as for offloading, must give back their values but not their layout.
  const bool is_aligned = reinterpret_cast<uintptr_t>(stats.const_data_ptr()) % sizeof(kernels::RowStats) == 0;
  const Tensor dense = stats.is_contiguous() && is_aligned ? stats : stats.clone(at::MemoryFormat::Contiguous);
  steps.gradient(rows_of(steps, logits, dense, shard), {.out = out, .upstream = steps.upstream_of_rows(upstream)});
}

Tensor backward(In logits, In labels, Shard shard, In stats, In upstream, const Options& options) {
  const Tensor out = empty_on_huge_pages(logits.sizes(), logits.options());
  write_gradient(out, logits, labels, shard, stats, upstream, options);
  return out;
}

void backward_in_place(In logits, In labels, Shard shard, In stats, In upstream, const Options& options) {
  TORCH_CHECK_VALUE(
      has_distinct_elements(logits),
      "cross_entropy: inplace_backward needs logits that do not overlap themselves, but their strides are ",
      logits.strides());
  write_gradient(logits, logits, labels, shard, stats, apart_from(logits, upstream), safe_from(logits, options));
  // Another node that saved the logits must raise, and not use the gradient in their place.
  logits.unsafeGetTensorImpl()->bump_version();
}

Tensor fused_into(In out, In logits, In labels, double grad_scale, const OptionalTensor& stored_scale,
                  const Options& options) {
  constexpr const char* kOp = "cross_entropy_and_grad";
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Steps steps = checked_steps(kOp, logits, labels, {}, safe_from(out, options));
  check_out(kOp, logits, out);
  Gradient gradient{.out = out, .scale = grad_scale};
  if (stored_scale) {
    check_same_device(kOp, {"grad_scale", *stored_scale}, {"logits", logits});
    TORCH_CHECK_VALUE(stored_scale->numel() == 1, kOp, ": grad_scale must be one number, but got the shape ",
                      stored_scale->sizes());
    gradient.upstream = apart_from(out, stored_scale->to(at::kFloat).reshape({}));
  }
  out.unsafeGetTensorImpl()->bump_version();
  const Tensor stats = steps.empty_stats(labels.numel());
  steps.fused(rows_of(steps, logits, stats, {}), gradient);
  return steps.finish(stats);
}

TwoTensors fused(In logits, In labels, double grad_scale, const OptionalTensor& stored_scale, const Options& options) {
  check_kind("cross_entropy_and_grad", {"logits", logits, Kind::kKernelReal});
  const Tensor out = empty_on_huge_pages(logits.sizes(), logits.options());
  return {fused_into(out, logits, labels, grad_scale, stored_scale, options), out};
}

using ForwardOp = Op<TwoTensors, In, In, Shard, std::string_view>;
template <class Result>
using BackwardOp = Op<Result, In, In, Shard, In, In>;

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static Tensor forward(AutogradContext* context, In logits, In labels, const std::vector<int64_t>& shard,
                        const Options& options, const std::function<TwoTensors()>& loss_and_stats) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [loss, stats] = loss_and_stats();
    save("cross_entropy", *context, {{logits, labels, stats}, options});
    context->saved_data["shard"] = shard;
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const BackwardOp<Tensor> fresh("isoloss::cross_entropy_backward");
    static const BackwardOp<void> in_place("isoloss::cross_entropy_backward_");
    TORCH_CHECK(!context->saved_data.count("spent"),
                "cross_entropy: with inplace_backward=True there can be only one backward pass, since the first has "
                "replaced the logits by their gradient");
    const auto [saved, options] = restore(*context);
    const std::vector<int64_t> shard = context->saved_data["shard"].toIntVector();
    variable_list gradients(5);
    // Under create_graph the fresh gradient serves, since differentiating that one raises.
    if (!options.inplace_backward || at::GradMode::is_enabled()) {
      gradients[0] = fresh(saved[0], saved[1], shard, saved[2], upstream[0], options);
      return gradients;
    }
    gradients[0] = saved[0].detach();
    in_place(gradients[0], saved[1], shard, saved[2], upstream[0], options);
    context->saved_data["spent"] = true;
    return gradients;
  }
};

// Autograd raises when a node's saved tensor has been overwritten, unless a hook saved it, as under checkpointing or
// offloading. So under a hook the gradient gets memory of its own. A node that read the logits earlier may have had a
// hook too, so the node that overwrites them goes last: of those that are ready, the highest number runs first.
Tensor with_autograd(In logits, In labels, const std::vector<int64_t>& shard, Options options,
                     const std::function<TwoTensors()>& loss_and_stats) {
  if (at::SavedTensorDefaultHooks::get_hooks()) options.inplace_backward = false;
  Tensor loss = CrossEntropy::apply(logits, labels, shard, options, loss_and_stats);
  if (options.inplace_backward && loss.grad_fn()) loss.grad_fn()->set_sequence_nr(0);
  return loss;
}

Tensor sharded_loss(In logits, In labels, Shard shard, std::string_view group, const Options& options) {
  static const ForwardOp op("isoloss::cross_entropy_forward");
  const std::function<TwoTensors()> loss_and_stats = [&] { return op(logits, labels, shard, group, options); };
  return with_autograd(logits, labels, shard.vec(), options, loss_and_stats);
}

}  // namespace

Tensor cross_entropy(In logits, In labels, const Options& options) {
  TORCH_CHECK_VALUE(logits.defined() && labels.defined(), "cross_entropy: ", logits.defined() ? "labels" : "logits",
                    " must be a tensor, but got an undefined one");
  check_same_device("cross_entropy", {"labels", labels}, {"logits", logits});
  return sharded_loss(logits, labels, {}, "", options);
}

Tensor token_log_probs(In logits, In labels, int64_t ignore_index) {
  constexpr const char* kOp = "token_log_probs";
  const Options options{.ignore_index = ignore_index, .reduction = Reduction::kNone};
  try {
    return cross_entropy(logits, labels, options).neg();
  } catch (const c10::Error&) {
    // The same complaint, under the name that the caller used.
    checked_steps(kOp, logits, labels, {}, options);
    throw;
  }
}

LossAndGradient cross_entropy_and_grad(In logits, In labels, const Options& options, double grad_scale,
                                       const OptionalTensor& out) {
  if (out) return {fused_into(*out, logits, labels, grad_scale, {}, options), *out};
  auto [loss, gradient] = fused(logits, labels, grad_scale, {}, options);
  return {loss, gradient};
}

Tensor vocab_parallel_cross_entropy(In logits, In labels, c10d::ProcessGroup& group, const Options& options,
                                    std::vector<int64_t> shard_sizes) {
  constexpr const char* kOp = "vocab_parallel_cross_entropy";
  check_labelled(kOp, {"logits", logits, Kind::kKernelReal}, labels);
  if (shard_sizes.empty()) {
    const Tensor all = from_all_ranks(group, at::full({1}, logits.size(-1), labels.options())).cpu();
    shard_sizes.assign(all.const_data_ptr<int64_t>(), all.const_data_ptr<int64_t>() + all.numel());
  }
  TORCH_CHECK_VALUE(std::ssize(shard_sizes) == group.getSize() && shard_sizes[group.getRank()] == logits.size(-1), kOp,
                    ": shard_sizes must give the width on each of ", group.getSize(), " ranks, ", logits.size(-1),
                    " on rank ", group.getRank(), ", but got ", at::IntArrayRef(shard_sizes));
  const std::vector<int64_t> shard{std::reduce(shard_sizes.begin(), shard_sizes.begin() + group.getRank()),
                                   std::reduce(shard_sizes.begin(), shard_sizes.end())};
  const std::function<TwoTensors()> loss_and_stats = [&] { return forward_on(&group, logits, labels, shard, options); };
  return with_autograd(logits, labels, shard, options, loss_and_stats);
}

TORCH_LIBRARY_FRAGMENT(isoloss, library) {
  const auto define = [&](const char* name, const char* leading, const char* result, c10::DispatchKey key,
                          auto function) {
    library.def(schema_with_options(name, leading, result).c_str());
    library.impl(name, torch::dispatch(key, function));
  };
  constexpr auto kTraced = c10::DispatchKey::CompositeImplicitAutograd;
  constexpr auto kOpaque = c10::DispatchKey::CompositeExplicitAutograd;
  define("cross_entropy", "Tensor logits, Tensor labels", "Tensor", kTraced,
         &Op<Tensor, In, In>::registered<cross_entropy>);
  define("vocab_parallel_cross_entropy", "Tensor logits, Tensor labels, int[] shard, str group", "Tensor", kTraced,
         &Op<Tensor, In, In, Shard, std::string_view>::registered<sharded_loss>);
  define("cross_entropy_forward", "Tensor logits, Tensor labels, int[] shard, str group", "(Tensor, Tensor)", kOpaque,
         &ForwardOp::registered<forward>);
  define("cross_entropy_backward", "Tensor logits, Tensor labels, int[] shard, Tensor stats, Tensor upstream", "Tensor",
         kOpaque, &BackwardOp<Tensor>::registered<backward>);
  define("cross_entropy_backward_", "Tensor(a!) logits, Tensor labels, int[] shard, Tensor stats, Tensor upstream",
         "()", kOpaque, &BackwardOp<void>::registered<backward_in_place>);
  define("cross_entropy_and_grad", "Tensor logits, Tensor labels, float grad_scale, Tensor? stored_scale",
         "(Tensor, Tensor)", kOpaque, &Op<TwoTensors, In, In, double, const OptionalTensor&>::registered<fused>);
  define("cross_entropy_and_grad_out",
         "Tensor(a!) out, Tensor logits, Tensor labels, float grad_scale, Tensor? stored_scale", "Tensor", kOpaque,
         &Op<Tensor, In, In, In, double, const OptionalTensor&>::registered<fused_into>);
  library.def("token_log_probs(Tensor logits, Tensor labels, int ignore_index=-100) -> Tensor", token_log_probs);
}

TORCH_LIBRARY_IMPL(isoloss, Autograd, library) {
  // Differentiating these, as a second derivative does, must raise and not give zeros.
  for (const char* name : {"cross_entropy_forward", "cross_entropy_backward"}) {
    library.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
  for (const char* name : {"cross_entropy_backward_", "cross_entropy_and_grad", "cross_entropy_and_grad_out"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace isoloss::ops
