#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

namespace isoloss::engine::comm {

enum class Kind { kSum, kMax, kMin, kBroadcast, kAllgather, kBarrier, kSend, kRecv };

// A group's members in its own rank order. Here and below, a rank is one of the whole run.
using Members = std::shared_ptr<const std::vector<int>>;

// One rank's part in a collective or a message.
struct Call {
  Kind kind;
  Members members;
  at::Tensor tensor;                 // undefined in a barrier
  std::vector<at::Tensor> gathered;  // allgather's outputs
  int source = -1;                   // of a broadcast or a message
  int destination = -1;              // of a message
  int tag = 0;                       // of a message
};

// The ranks that must all make the call: the group, or a message's source and then its destination.
std::vector<int> parties(const Call& call);

// Whether two ranks' calls are parts of one operation: the group's next collective, or both ends of a message.
bool meet(const Call& a, const Call& b);

// Whether calls that meet have the same kind, root, dtype and size.
bool agree(const Call& a, const Call& b);

// Moves the data, given the call of each of the parties in their order.
void complete(std::span<Call* const> calls);

// "rank 3" or "ranks 0, 1, 2".
std::string describe_ranks(const std::vector<int>& ranks);

// Such as "send(Float[6] to rank 1, tag 0)". It names the group unless that has all `world_size` ranks in order.
std::string describe(const Call& call, int world_size);

}  // namespace isoloss::engine::comm
