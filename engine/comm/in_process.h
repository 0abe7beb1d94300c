#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/engine/comm/group_error.h"

namespace isoloss::engine {

// Runs `rank_main` on `world_size` threads, each with its own handle on one group, and waits for them all.
//
// The group has allreduce (sum, max, min), broadcast, allgather, barrier, send and recv, on one tensor a call. A call
// returns once it is complete, so a send waits for its recv, as NCCL's may. Reductions run in rank order.
//
// A deadlock, a mismatch or an exception that leaves `rank_main` makes every waiting and later call throw GroupError.
// The first cause is rethrown here.
void run_in_process(int world_size, const std::function<void(c10::intrusive_ptr<c10d::ProcessGroup>)>& rank_main);

// A group of the calling thread alone.
c10::intrusive_ptr<c10d::ProcessGroup> one_rank_group();

// The group whose rank i is `ranks[i]` of the in-process group `parent`. Only its members call this, and it does not
// communicate. Deadlocks are detected across all groups of a run.
c10::intrusive_ptr<c10d::ProcessGroup> in_process_subgroup(const c10d::ProcessGroup& parent,
                                                           const std::vector<int>& ranks);

}  // namespace isoloss::engine
