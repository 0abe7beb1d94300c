#include "isoloss/engine/parallel.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <functional>
#include <utility>

#include "isoloss/engine/replicas.h"
#include "isoloss/kernels/torch/vocab_parallel.h"

namespace isoloss::engine {
namespace {

using Map = std::function<at::Tensor(const at::Tensor&)>;

struct Transpose : torch::CustomClassHolder {
  explicit Transpose(Map given) : map(std::move(given)) {}
  Map map;
};

// A linear map, with its transpose for the backward pass.
struct LinearMap : torch::autograd::Function<LinearMap> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input, const Map& map,
                            const Map& transpose) {
    context->saved_data["transpose"] = c10::IValue::make_capsule(c10::make_intrusive<Transpose>(transpose));
    return map(input);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto transpose = c10::static_intrusive_pointer_cast<Transpose>(context->saved_data["transpose"].toCapsule());
    return {transpose->map(gradients[0]), {}, {}};
  }
};

bool is_alone(const GroupHandle& group) { return !group || group->getSize() == 1; }

at::Tensor copied(const at::Tensor& tensor) { return tensor.clone(at::MemoryFormat::Contiguous); }

Map summing(const GroupHandle& group) {
  return [group](const at::Tensor& part) { return all_reduce(*group, copied(part)); };
}

Map joining(int64_t dim, const GroupHandle& group) {
  return [dim, group](const at::Tensor& slice) { return at::cat(all_gather(*group, slice.contiguous()), dim); };
}

// Gloo and the in-process group have no reduce-scatter.
Map scattering(int64_t dim, const GroupHandle& group) {
  return [dim, group](const at::Tensor& part) { return copied(slice_of(summing(group)(part), dim, group)); };
}

}  // namespace

at::Tensor to_shards(const at::Tensor& same, const GroupHandle& group) {
  return is_alone(group) ? same : LinearMap::apply(same, Map(copied), summing(group));
}

at::Tensor sum_shards(const at::Tensor& part, const GroupHandle& group) {
  return is_alone(group) ? part : LinearMap::apply(part, summing(group), Map(copied));
}

at::Tensor join_slices(const at::Tensor& slice, int64_t dim, const GroupHandle& group) {
  return is_alone(group) ? slice : LinearMap::apply(slice, joining(dim, group), scattering(dim, group));
}

at::Tensor sum_to_slice(const at::Tensor& part, int64_t dim, const GroupHandle& group) {
  return is_alone(group) ? part : LinearMap::apply(part, scattering(dim, group), joining(dim, group));
}

at::Tensor slice_of(const at::Tensor& whole, int64_t dim, const GroupHandle& group) {
  if (is_alone(group)) return whole;
  TORCH_CHECK_VALUE(whole.size(dim) % group->getSize() == 0, "slice_of: dimension ", dim, " must be a multiple of the ",
                    group->getSize(), " ranks, but the shape is ", whole.sizes(), "; pad it");
  const int64_t width = whole.size(dim) / group->getSize();
  return whole.narrow(dim, group->getRank() * width, width);
}

at::Tensor next_labels(const at::Tensor& labels, int64_t ignore_index) {
  TORCH_CHECK_VALUE(labels.dim() >= 1, "next_labels: labels must have shape [..., T], but are a scalar");
  return at::cat({labels.slice(-1, 1), at::full_like(labels.slice(-1, 0, 1), ignore_index)}, -1);
}

Loss sharded_token_loss(const at::Tensor& logits, const at::Tensor& targets, const GroupHandle& vocabulary,
                        int64_t ignore_index) {
  const ops::CrossEntropyOptions options{.ignore_index = ignore_index};
  return {is_alone(vocabulary) ? ops::cross_entropy(logits, targets, options)
                               : ops::vocab_parallel_cross_entropy(logits, targets, *vocabulary, options),
          targets.ne(ignore_index).sum().item<int64_t>()};
}

}  // namespace isoloss::engine
