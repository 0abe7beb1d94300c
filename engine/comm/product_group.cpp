#include "isoloss/engine/comm/product_group.h"

#include <ATen/ops/stack.h>

#include <utility>
#include <vector>

#include "isoloss/engine/comm/in_process.h"
#include "isoloss/engine/replicas.h"

namespace isoloss::engine {
namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class ProductGroup : public c10d::ProcessGroup {
 public:
  ProductGroup(Group outer, Group inner)
      : ProcessGroup((outer->getRank() * inner->getSize()) + inner->getRank(), outer->getSize() * inner->getSize()),
        outer_(std::move(outer)),
        inner_(std::move(inner)) {}

  const std::string getBackendName() const override { return outer_->getBackendName(); }

  WorkPtr allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    inner_->allreduce(tensors, options)->wait();
    return outer_->allreduce(tensors, options);
  }

  WorkPtr broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    inner_->broadcast(tensors, {.rootRank = options.rootRank % inner_->getSize()})->wait();
    return outer_->broadcast(tensors, {.rootRank = options.rootRank / inner_->getSize()});
  }

  WorkPtr allgather(std::vector<std::vector<at::Tensor>>& outputs, std::vector<at::Tensor>& inputs,
                    const c10d::AllgatherOptions& /*options*/) override {
    const std::vector<at::Tensor> rows = all_gather(*outer_, at::stack(all_gather(*inner_, inputs.at(0))));
    for (int rank = 0; rank < getSize(); ++rank)
      outputs.at(0).at(rank).copy_(rows[rank / inner_->getSize()][rank % inner_->getSize()]);
    return one_rank_group()->barrier();  // which is complete at once
  }

 private:
  Group outer_;
  Group inner_;
};

}  // namespace

Group product_group(Group outer, Group inner) {
  if (!inner || inner->getSize() == 1) return outer ? std::move(outer) : one_rank_group();
  if (!outer || outer->getSize() == 1) return inner;
  return c10::make_intrusive<ProductGroup>(std::move(outer), std::move(inner));
}

}  // namespace isoloss::engine
