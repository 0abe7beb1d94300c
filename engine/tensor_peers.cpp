#include "isoloss/engine/tensor_peers.h"

#include <ATen/ops/full.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <unordered_set>

#include "isoloss/engine/comm/in_process.h"
#include "isoloss/engine/replicas.h"
#include "isoloss/engine/updater.h"

namespace isoloss::engine {
namespace {

class TensorSet {
 public:
  explicit TensorSet(const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors) members_.insert(tensor.unsafeGetTensorImpl());
  }
  bool has(const at::Tensor& tensor) const { return members_.contains(tensor.unsafeGetTensorImpl()); }

 private:
  std::unordered_set<const c10::TensorImpl*> members_;
};

void check_listed(const char* list, const std::vector<at::Tensor>& tensors, const TensorSet& parameters) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    TORCH_CHECK_VALUE(parameters.has(tensors[i]), "each of `", list, "` must be a parameter of the optimizer, but ",
                      list, "[", i, "] is not");
  }
}

}  // namespace

TensorPeers::TensorPeers(const Axes& axes, const MasterWeights& weights, at::Device device, int64_t bucket_bytes)
    : group_(axes.tensor ? axes.tensor : one_rank_group()), device_(device), bucket_bytes_(bucket_bytes) {
  const TensorSet sharded(axes.sharded);
  const TensorSet partial(axes.partial);
  succeed_together(*group_, "Axes", device, [&] {
    const TensorSet parameters(weights.parameters());
    check_listed("sharded", axes.sharded, parameters);
    check_listed("partial", axes.partial, parameters);
    TORCH_CHECK_VALUE(std::ranges::none_of(axes.partial, [&](const at::Tensor& each) { return sharded.has(each); }),
                      "`partial` must list only copies, but one of them is in `sharded` too");
  });
  if (group_->getSize() == 1) return;

  std::vector<size_t> indices;
  std::vector<at::Tensor> first_peers;
  for (size_t i = 0; i < weights.parameters().size(); ++i) {
    if (sharded.has(weights.parameters()[i])) continue;
    indices.push_back(i);
    copies_.push_back(weights.masters()[i]);
    first_peers.push_back(copies_.back().detach().clone());
    if (partial.has(weights.parameters()[i])) partial_.push_back(copies_.back());
  }
  // A part that was not listed would pass for a copy, so a difference is a mistake, and nothing is overwritten.
  copy_from_rank_0(*group_, first_peers, bucket_bytes);
  succeed_together(*group_, "Axes", device, [&] {
    for (size_t i = 0; i < copies_.size(); ++i) {
      TORCH_CHECK_VALUE(copies_[i].equal(first_peers[i]),
                        "a parameter must be in `sharded` or start equal on all "
                        "tensor ranks, but parameter ",
                        indices[i], " of the shape ", copies_[i].sizes(), " differs");
    }
  });
}

void TensorPeers::check_same(const Window& window) const {
  if (group_->getSize() == 1) return;
  std::string counts;
  for (const Term& term : window.terms()) counts += c10::str("[", c10::Join(", ", term.counts), "]");
  TORCH_CHECK_VALUE(same_on_all_ranks(*group_, counts, device_),
                    "the tensor ranks must give the same window, but they differ; rank ", group_->getRank(),
                    " has the counts ", counts);
}

void TensorPeers::complete_gradients() const {
  // Whole gradients are averaged too, since a kernel that is not deterministic would let their copies drift apart.
  average_gradients(*group_, copies_, bucket_bytes_);
  for (const at::Tensor& master : partial_) {
    if (master.grad().defined()) master.mutable_grad().mul_(group_->getSize());
  }
}

double TensorPeers::unscale(const std::vector<at::Tensor>& masters, double scale) const {
  if (group_->getSize() == 1) return unscale_gradients(masters, scale);
  const TensorSet is_copy(copies_);
  std::vector<at::Tensor> copies;
  std::vector<at::Tensor> parts;
  for (const at::Tensor& master : masters) (is_copy.has(master) ? copies : parts).push_back(master);
  const double squares = unscale_gradients(parts, scale) + (unscale_gradients(copies, scale) / group_->getSize());
  return all_reduce(*group_, at::full({1}, squares, at::device(device_).dtype(at::kDouble))).item<double>();
}

}  // namespace isoloss::engine
