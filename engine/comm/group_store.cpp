#include "isoloss/engine/comm/group_store.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace isoloss::engine {

c10::intrusive_ptr<c10d::Store> group_store(const c10::intrusive_ptr<c10d::Store>& store, const std::string& name,
                                            int rank, int world_size, const std::string& member) {
  const std::string group = c10::str("isoloss/", name, "/of-", world_size);
  const std::string holder = store->compareSet(c10::str(group, "/holder-", rank), std::string(), member);
  TORCH_CHECK_VALUE(holder == member,
                    "nccl_group: groups of other members on one store need names of their own, but rank ", rank,
                    " of '", name, "' is both ", holder, " and ", member);
  // All members make their groups in one order, so each counts to the same number without waiting for the others.
  const int64_t number = store->add(c10::str(group, "/joined-", rank), 1);
  return c10::make_intrusive<c10d::PrefixStore>(c10::str(group, "/", number), store);
}

}  // namespace isoloss::engine
