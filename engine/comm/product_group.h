#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace isoloss::engine {

// Two axes of a mesh as one group, in which this rank is number `outer rank * inner size + inner rank`. It has
// allreduce, broadcast and allgather, each as one call along each axis. A group that is null counts as one rank.
c10::intrusive_ptr<c10d::ProcessGroup> product_group(c10::intrusive_ptr<c10d::ProcessGroup> outer,
                                                     c10::intrusive_ptr<c10d::ProcessGroup> inner);

}  // namespace isoloss::engine
