#include "isoloss/engine/comm/group_store.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <vector>

namespace isoloss::engine {
namespace {

class GroupStore : public testing::Test {
 protected:
  c10::intrusive_ptr<c10d::Store> store_ = c10::make_intrusive<c10d::HashStore>();
};

// As NCCL starts: rank 0 leaves an id under a key that is the same for every group, and the others fetch it.
TEST_F(GroupStore, EachGroupOnOneStoreGetsItsOwnId) {
  struct Group {
    const char* name;
    int size;
    const char* first;
    const char* second;
  };
  const std::vector<Group> groups{
      {"world", 2, "a", "b"}, {"world", 2, "a", "b"}, {"world", 3, "a", "b"}, {"stages", 2, "c", "d"}};
  for (size_t i = 0; i < groups.size(); ++i) {
    group_store(store_, groups[i].name, 0, groups[i].size, groups[i].first)->set("0", std::to_string(i));
  }
  for (size_t i = 0; i < groups.size(); ++i) {
    const auto theirs = group_store(store_, groups[i].name, 1, groups[i].size, groups[i].second);
    ASSERT_TRUE(theirs->check({"0"}));
    EXPECT_EQ(theirs->get_to_str("0"), std::to_string(i));
  }
  EXPECT_FALSE(store_->check({"0"}));
}

TEST_F(GroupStore, OtherMembersNeedAnotherName) {
  group_store(store_, "world", 1, 2, "b");
  EXPECT_THAT([&] { group_store(store_, "world", 1, 2, "d"); },
              testing::ThrowsMessage<c10::Error>(testing::HasSubstr("rank 1 of 'world' is both b and d")));
}

}  // namespace
}  // namespace isoloss::engine
