#include "isoloss/engine/comm/in_process.h"

#include <ATen/Parallel.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/types.h>

#include <atomic>
#include <latch>
#include <stdexcept>
#include <string>

#include "isoloss/engine/replicas.h"

namespace isoloss::engine {
namespace {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
using testing::HasSubstr;

void send(const Group& group, const at::Tensor& tensor, int to, int tag = 0) {
  std::vector tensors{tensor};
  group->send(tensors, to, tag)->wait();
}

at::Tensor recv(const Group& group, const at::Tensor& tensor, int from, int tag = 0) {
  std::vector tensors{tensor};
  group->recv(tensors, from, tag)->wait();
  return tensor;
}

at::Tensor broadcast(const Group& group, const at::Tensor& tensor, int root) {
  std::vector tensors{tensor};
  group->broadcast(tensors, {.rootRank = root})->wait();
  return tensor;
}

template <typename Error = GroupError>
std::string failure(int world_size, const std::function<void(Group)>& rank_main) {
  try {
    run_in_process(world_size, rank_main);
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TEST(InProcess, CollectivesGiveEveryRankTheResult) {
  for (const int size : {1, 2, 3, 8, 64}) {
    run_in_process(size, [&](Group group) {
      const auto mine = [&] { return at::full({}, group->getRank() + 1, at::kLong); };
      EXPECT_EQ(all_reduce(*group, mine()).item<int>(), size * (size + 1) / 2);
      EXPECT_EQ(all_reduce(*group, mine(), c10d::ReduceOp::MAX).item<int>(), size);
      EXPECT_EQ(all_reduce(*group, mine(), c10d::ReduceOp::MIN).item<int>(), 1);
      EXPECT_EQ(broadcast(group, mine(), size / 2).item<int>(), size / 2 + 1);

      const at::Tensor gathered = at::zeros({size}, at::kLong);
      std::vector<std::vector<at::Tensor>> outputs{gathered.unbind()};
      std::vector inputs{mine()};
      group->allgather(outputs, inputs)->wait();
      EXPECT_TRUE(gathered.equal(at::arange(1, size + 1)));
    });
  }
}

TEST(InProcess, SumsInRankOrder) {
  // In fp32, ((2^24 + 1) - 2^24) + 0.5 is 0.5, and it is 1.5 if the large values meet first.
  const float values[] = {16777216, 1, -16777216, 0.5};
  run_in_process(4, [&](Group group) {
    for (int i = 0; i < 200; ++i)
      EXPECT_EQ(all_reduce(*group, at::tensor(values[group->getRank()])).item<float>(), 0.5);
  });
}

TEST(InProcess, BarrierWaitsForAll) {
  std::atomic<int> arrived = 0;
  run_in_process(8, [&](Group group) {
    ++arrived;
    group->barrier()->wait();
    EXPECT_EQ(arrived, 8);
  });
}

TEST(InProcess, MessagesKeepDtypeAndElementOrder) {
  const at::Tensor strided = at::arange(6).view({2, 3}).t();
  for (const at::Tensor& message : {strided, strided.gt(1), at::zeros({0}), at::ones({}, at::kBFloat16)}) {
    run_in_process(2, [&](Group group) {
      if (group->getRank() == 1) return send(group, message, 0);
      EXPECT_TRUE(recv(group, at::zeros(message.sizes(), message.options()), 1).equal(message));
    });
  }
}

TEST(InProcess, SendsThatNeedBufferingDeadlock) {
  EXPECT_EQ(failure(3, [](Group group) { send(group, at::ones({2}), (group->getRank() + 1) % 3); }),
            "deadlock:\n"
            "  rank 0 waits for rank 1 in send(Float[2] to rank 1, tag 0)\n"
            "  rank 1 waits for rank 2 in send(Float[2] to rank 2, tag 0)\n"
            "  rank 2 waits for rank 0 in send(Float[2] to rank 0, tag 0)");
}

TEST(InProcess, WaitingForAReturnedRankIsADeadlock) {
  // Repeated for both orders of the wait and the return.
  for (int i = 0; i < 100; ++i) {
    const int waiter = i % 2;
    const auto rank_main = [&](Group group) {
      if (group->getRank() == waiter) group->barrier();
    };
    EXPECT_EQ(failure(2, rank_main), c10::str("deadlock:\n  rank ", waiter, " waits for rank ", 1 - waiter,
                                              " in barrier()\n  rank ", 1 - waiter, " has returned"));
  }
}

TEST(InProcess, FindsADeadlockWhileAnotherRankIsBusy) {
  std::latch told(2);
  const auto rank_main = [&](Group group) {
    if (group->getRank() == 2) return told.wait();
    const at::Tensor data = at::ones({1});
    EXPECT_THROW(group->getRank() == 0 ? send(group, data, 1, 7) : void(recv(group, data, 0, 8)), GroupError);
    told.count_down();
  };
  EXPECT_THAT(failure(3, rank_main), HasSubstr("rank 1 waits for rank 0 in recv(Float[1] from rank 0, tag 8)"));
}

TEST(InProcess, NamesBothSidesOfAMismatch) {
  using Main = std::function<void(Group)>;
  const auto mismatch = [](const Main& first, const Main& second) {
    return failure(2, [&](Group group) { (group->getRank() == 0 ? first : second)(group); });
  };
  const Main sum = [](Group g) { all_reduce(*g, at::ones({2})); };
  const std::string start = "mismatch: rank 0 calls allreduce(sum of Float[2]), but rank 1 calls ";
  EXPECT_EQ(mismatch(sum, [](Group g) { g->barrier(); }), start + "barrier()");
  EXPECT_EQ(mismatch(sum, [](Group g) { all_reduce(*g, at::ones({3})); }), start + "allreduce(sum of Float[3])");
  EXPECT_EQ(mismatch(sum, [](Group g) { all_reduce(*g, at::ones({2}, at::kInt)); }),
            start + "allreduce(sum of Int[2])");
  EXPECT_EQ(mismatch(sum, [](Group g) { all_reduce(*g, at::ones({2}), c10d::ReduceOp::MAX); }),
            start + "allreduce(max of Float[2])");
  EXPECT_EQ(failure(2, [](Group g) { broadcast(g, at::ones({1}), g->getRank()); }),
            "mismatch: rank 0 calls broadcast(Float[1] from rank 0), but rank 1 calls broadcast(Float[1] from rank 1)");
  EXPECT_EQ(
      mismatch([](Group g) { send(g, at::ones({2}, at::kBool), 1); }, [](Group g) { recv(g, at::ones({2}), 0); }),
      "mismatch: rank 0 calls send(Bool[2] to rank 1, tag 0), but rank 1 calls recv(Float[2] from rank 0, tag 0)");
}

TEST(InProcess, AnExceptionWakesAllAndIsRethrown) {
  std::atomic<int> woken = 0;
  const auto rank_main = [&](Group group) {
    if (group->getRank() == 5) throw std::out_of_range("no such sample");
    try {
      group->barrier();
    } catch (const GroupError& error) {
      EXPECT_STREQ(error.what(), "rank 5 failed: no such sample");
      ++woken;
      throw;
    }
  };
  EXPECT_EQ(failure<std::out_of_range>(8, rank_main), "no such sample");
  EXPECT_EQ(woken, 7);
}

TEST(InProcess, SubgroupsHaveTheirOwnRanks) {
  run_in_process(4, [](Group world) {
    const int rank = world->getRank();
    const Group pair = in_process_subgroup(*world, {rank % 2 + 2, rank % 2});
    EXPECT_EQ(pair->getRank(), rank < 2 ? 1 : 0);
    EXPECT_EQ(all_reduce(*pair, at::tensor(rank)).item<int>(), 2 * (rank % 2) + 2);
    EXPECT_EQ(broadcast(pair, at::tensor(rank), 0).item<int>(), rank % 2 + 2);
  });
}

TEST(InProcess, FindsADeadlockAcrossGroups) {
  const auto rank_main = [](Group world) {
    (world->getRank() == 0 ? in_process_subgroup(*world, {1, 0}) : world)->barrier();
  };
  EXPECT_EQ(failure(2, rank_main),
            "deadlock:\n"
            "  rank 0 waits for rank 1 in barrier() in the group of ranks 1, 0\n"
            "  rank 1 waits for rank 0 in barrier()");
}

TEST(InProcess, ABadArgumentLeavesTheGroupUsable) {
  EXPECT_THROW(run_in_process(0, [](Group) {}), c10::ValueError);
  run_in_process(2, [](Group group) {
    EXPECT_THROW(send(group, at::ones({1}), group->getRank()), c10::ValueError);
    EXPECT_THROW(recv(group, at::ones({1}), 2), c10::ValueError);
    EXPECT_THROW(broadcast(group, at::ones({1}), -1), c10::ValueError);
    EXPECT_THROW(all_reduce(*group, at::ones({1}), c10d::ReduceOp::PRODUCT), c10::ValueError);
    EXPECT_THROW(in_process_subgroup(*group, {1 - group->getRank()}), c10::ValueError);
    EXPECT_EQ(all_reduce(*group, at::ones({1})).item<float>(), 2);
  });
}

TEST(InProcess, RanksShareTheCallersThreads) {
  const int threads = at::get_num_threads();
  run_in_process(2, [&](Group) { EXPECT_EQ(at::get_num_threads(), std::max(1, threads / 2)); });
  run_in_process(1, [&](Group) { EXPECT_EQ(at::get_num_threads(), threads); });
  EXPECT_EQ(at::get_num_threads(), threads);
}

}  // namespace
}  // namespace isoloss::engine
