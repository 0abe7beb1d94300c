#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <string>
#include <vector>

#include "isoloss/engine/comm/call.h"

namespace isoloss::engine::comm {

// Where the calls of one run's ranks meet, whatever their group. A rank is running, waiting in one call, or has
// returned. So the hub knows who waits for whom, and needs no timer to tell a deadlock from a slow rank.
class Hub {
 public:
  explicit Hub(int world_size);

  // Returns once all of the call's parties have made it and the data has moved. Throws GroupError if that cannot
  // happen.
  void perform(int rank, Call call);

  // Records that `rank` will make no more calls, because of `error` if there is one.
  void leave(int rank, const std::exception_ptr& error);

  void rethrow_first_cause();

 private:
  struct Rank {
    Call* waiting_in = nullptr;
    bool returned = false;
    std::condition_variable wake;
  };

  void arrive(int rank);
  std::vector<int> awaited_by(int rank) const;
  bool waits_forever(int rank) const;
  std::string describe_deadlock() const;
  void fail(const std::string& message, const std::exception_ptr& cause = nullptr);

  const int world_size_;
  std::mutex mutex_;
  std::vector<Rank> ranks_;
  std::exception_ptr first_cause_;
  std::string failure_;  // what the other ranks are told about it
};

}  // namespace isoloss::engine::comm
