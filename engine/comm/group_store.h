#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace isoloss::engine {

// The part of `store` in which the ranks of one new group meet, so that any number of groups can share the store.
//
// `member` tells this caller from all others. The same members may make a group again under the same name. A rank that
// another member has taken under this name and size throws, since the store cannot tell whose partner it is.
c10::intrusive_ptr<c10d::Store> group_store(const c10::intrusive_ptr<c10d::Store>& store, const std::string& name,
                                            int rank, int world_size, const std::string& member);

}  // namespace isoloss::engine
