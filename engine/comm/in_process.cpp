#include "isoloss/engine/comm/in_process.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <utility>

#include "isoloss/engine/comm/call.h"
#include "isoloss/engine/comm/hub.h"
#include "isoloss/engine/comm/thread_limit.h"

namespace isoloss::engine {
namespace {

using comm::Kind;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

struct FinishedWork : c10d::Work {
  FinishedWork() { finish(); }
  // c10d's own wait leaks a small block for each thread that calls it.
  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
};

const at::Tensor& only_tensor(const char* op, const std::vector<at::Tensor>& tensors) {
  TORCH_CHECK_VALUE(tensors.size() == 1, op, ": the in-process group takes one tensor, but got ", tensors.size());
  TORCH_CHECK_VALUE(tensors[0].defined(), op, ": the tensor must be defined");
  TORCH_CHECK_VALUE(tensors[0].layout() == at::kStrided, op, ": the tensor must be dense, but is ",
                    tensors[0].layout());
  return tensors[0];
}

Kind kind_of(c10d::ReduceOp::RedOpType op) {
  if (op == c10d::ReduceOp::SUM) return Kind::kSum;
  if (op == c10d::ReduceOp::MAX) return Kind::kMax;
  TORCH_CHECK_VALUE(op == c10d::ReduceOp::MIN,
                    "allreduce: the in-process group has SUM, MAX and MIN, but got ReduceOp ", static_cast<int>(op));
  return Kind::kMin;
}

// Checks a c10d call's arguments and hands it to the hub, with the group's ranks translated to those of the run.
class InProcessGroup : public c10d::ProcessGroup {
 public:
  InProcessGroup(std::shared_ptr<comm::Hub> hub, comm::Members members, int rank)
      : ProcessGroup(rank, static_cast<int>(members->size())),
        hub_(std::move(hub)),
        members_(std::move(members)),
        self_((*members_)[rank]) {}

  const std::string getBackendName() const override { return "in-process"; }

  WorkPtr allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    return perform({.kind = kind_of(options.reduceOp), .tensor = only_tensor("allreduce", tensors)});
  }

  WorkPtr broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return perform({.kind = Kind::kBroadcast,
                    .tensor = only_tensor("broadcast", tensors),
                    .source = member("broadcast", options.rootRank)});
  }

  WorkPtr allgather(std::vector<std::vector<at::Tensor>>& outputs, std::vector<at::Tensor>& inputs,
                    const c10d::AllgatherOptions&) override {
    const at::Tensor& input = only_tensor("allgather", inputs);
    TORCH_CHECK_VALUE(outputs.size() == 1, "allgather: there must be one list of outputs, but got ", outputs.size());
    TORCH_CHECK_VALUE(outputs[0].size() == members_->size(), "allgather: there must be an output for each of the ",
                      members_->size(), " ranks, but got ", outputs[0].size());
    for (const at::Tensor& output : outputs[0]) {
      TORCH_CHECK_VALUE(output.scalar_type() == input.scalar_type() && output.numel() == input.numel(),
                        "allgather: an output must be like the input, ", input.scalar_type(), "[", input.numel(),
                        "], but one is ", output.scalar_type(), "[", output.numel(), "]");
    }
    return perform({.kind = Kind::kAllgather, .tensor = input, .gathered = outputs[0]});
  }

  WorkPtr barrier(const c10d::BarrierOptions&) override { return perform({.kind = Kind::kBarrier}); }

  WorkPtr send(std::vector<at::Tensor>& tensors, int destination, int tag) override {
    return perform({.kind = Kind::kSend,
                    .tensor = only_tensor("send", tensors),
                    .source = self_,
                    .destination = peer("send", destination),
                    .tag = tag});
  }

  WorkPtr recv(std::vector<at::Tensor>& tensors, int source, int tag) override {
    return perform({.kind = Kind::kRecv,
                    .tensor = only_tensor("recv", tensors),
                    .source = peer("recv", source),
                    .destination = self_,
                    .tag = tag});
  }

  c10::intrusive_ptr<c10d::ProcessGroup> subgroup(const std::vector<int>& ranks) const {
    std::vector<int> members;
    for (const int rank : ranks) {
      TORCH_CHECK_VALUE(std::ranges::count(ranks, rank) == 1, "in_process_subgroup: rank ", rank, " is listed twice");
      members.push_back(member("in_process_subgroup", rank));
    }
    const auto self = std::ranges::find(members, self_);
    TORCH_CHECK_VALUE(self != members.end(), "in_process_subgroup: the caller must be a member, but rank ", getRank(),
                      " is not among ", comm::describe_ranks(ranks));
    return c10::make_intrusive<InProcessGroup>(hub_, std::make_shared<const std::vector<int>>(members),
                                               static_cast<int>(self - members.begin()));
  }

 private:
  int member(const char* op, int64_t rank) const {
    TORCH_CHECK_VALUE(rank >= 0 && rank < getSize(), op, ": a rank must be in [0, ", getSize(), "), but got ", rank);
    return (*members_)[rank];
  }

  int peer(const char* op, int rank) const {
    TORCH_CHECK_VALUE(rank != getRank(), op, ": the peer must be another rank, but rank ", rank, " names itself");
    return member(op, rank);
  }

  WorkPtr perform(comm::Call call) {
    call.members = members_;
    hub_->perform(self_, std::move(call));
    return c10::make_intrusive<FinishedWork>();
  }

  std::shared_ptr<comm::Hub> hub_;
  comm::Members members_;
  int self_;
};

comm::Members all_ranks(int world_size) {
  std::vector<int> ranks(world_size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return std::make_shared<const std::vector<int>>(std::move(ranks));
}

}  // namespace

void run_in_process(int world_size, const std::function<void(c10::intrusive_ptr<c10d::ProcessGroup>)>& rank_main) {
  TORCH_CHECK_VALUE(world_size >= 1, "run_in_process: the world size must be at least 1, but is ", world_size);
  const auto hub = std::make_shared<comm::Hub>(world_size);
  const comm::Members members = all_ranks(world_size);
  // Left alone, every rank would start a team of threads as large as the machine.
  const int threads_per_rank = std::max(1, at::get_num_threads() / world_size);

  const auto run_rank = [&](int rank) {
    std::exception_ptr error;
    try {
      comm::limit_intra_op_threads(threads_per_rank);
      rank_main(c10::make_intrusive<InProcessGroup>(hub, members, rank));
    } catch (...) {
      error = std::current_exception();
    }
    hub->leave(rank, error);
  };

  std::vector<std::thread> threads;
  for (int rank = 0; rank < world_size; ++rank) {
    try {
      threads.emplace_back(run_rank, rank);
    } catch (...) {
      // The system is out of threads, and the ranks that did start would wait for this one.
      hub->leave(rank, std::current_exception());
      break;
    }
  }
  for (std::thread& thread : threads) thread.join();
  hub->rethrow_first_cause();
}

c10::intrusive_ptr<c10d::ProcessGroup> one_rank_group() {
  return c10::make_intrusive<InProcessGroup>(std::make_shared<comm::Hub>(1), all_ranks(1), 0);
}

c10::intrusive_ptr<c10d::ProcessGroup> in_process_subgroup(const c10d::ProcessGroup& parent,
                                                           const std::vector<int>& ranks) {
  const auto* group = dynamic_cast<const InProcessGroup*>(&parent);
  TORCH_CHECK_VALUE(group, "in_process_subgroup: the parent must be in process, but is ", parent.getBackendName());
  return group->subgroup(ranks);
}

}  // namespace isoloss::engine
