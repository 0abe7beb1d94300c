#include "isoloss/engine/comm/hub.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <set>
#include <utility>

#include "isoloss/engine/comm/group_error.h"

namespace isoloss::engine::comm {
namespace {

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& e) {
    return e.what_without_backtrace();
  } catch (const std::exception& e) {
    return e.what();
  } catch (...) {
    return "an exception of unknown type";
  }
}

}  // namespace

Hub::Hub(int world_size) : world_size_(world_size), ranks_(world_size) {}

void Hub::perform(int rank, Call call) {
  std::unique_lock lock(mutex_);
  Rank& self = ranks_[rank];
  TORCH_CHECK(!self.returned, "in-process group: rank ", rank, " has returned, so its group can no longer be used");
  TORCH_CHECK(!self.waiting_in, "in-process group: a rank makes one call at a time, but rank ", rank, " is already in ",
              describe(*self.waiting_in, world_size_));
  if (first_cause_) throw GroupError(failure_);

  self.waiting_in = &call;
  try {
    arrive(rank);
  } catch (...) {
    fail(c10::str(describe(call, world_size_), " failed: ", message_of(std::current_exception())));
  }
  self.wake.wait(lock, [&] { return !self.waiting_in || first_cause_; });
  if (std::exchange(self.waiting_in, nullptr)) throw GroupError(failure_);
}

void Hub::leave(int rank, const std::exception_ptr& error) {
  const std::lock_guard lock(mutex_);
  ranks_[rank].returned = true;
  if (first_cause_) return;
  if (error) return fail(c10::str("rank ", rank, " failed: ", message_of(error)), error);
  for (int other = 0; other < world_size_; ++other) {
    const Call* call = ranks_[other].waiting_in;
    if (call && std::ranges::count(parties(*call), rank) > 0) return fail(describe_deadlock());
  }
}

void Hub::rethrow_first_cause() {
  const std::lock_guard lock(mutex_);
  if (first_cause_) std::rethrow_exception(first_cause_);
}

// The last party to arrive moves the data for all.
void Hub::arrive(int rank) {
  const Call& call = *ranks_[rank].waiting_in;
  const std::vector<int> needed = parties(call);
  std::vector<Call*> present;
  for (const int party : needed) {
    Call* other = ranks_[party].waiting_in;
    if (!other || !meet(call, *other)) continue;
    if (!agree(call, *other)) {
      const auto line = [&](int r) {
        return c10::str("rank ", r, " calls ", describe(*ranks_[r].waiting_in, world_size_));
      };
      return fail(c10::str("mismatch: ", line(std::min(rank, party)), ", but ", line(std::max(rank, party))));
    }
    present.push_back(other);
  }
  if (present.size() < needed.size()) {
    if (waits_forever(rank)) fail(describe_deadlock());
    return;
  }
  complete(present);
  for (const int party : needed) {
    ranks_[party].waiting_in = nullptr;
    ranks_[party].wake.notify_one();
  }
}

std::vector<int> Hub::awaited_by(int rank) const {
  const Call* call = ranks_[rank].waiting_in;
  if (!call) return {};
  std::vector<int> absent = parties(*call);
  std::erase_if(absent, [&](int party) { return ranks_[party].waiting_in && meet(*call, *ranks_[party].waiting_in); });
  return absent;
}

// There was no deadlock before `rank` began to wait, so a new one leads from it to itself or to a returned rank.
bool Hub::waits_forever(int rank) const {
  std::vector<bool> seen(world_size_);
  std::vector<int> pending = awaited_by(rank);
  while (!pending.empty()) {
    const int next = pending.back();
    pending.pop_back();
    if (next == rank || ranks_[next].returned) return true;
    if (seen[next]) continue;
    seen[next] = true;
    for (const int awaited : awaited_by(next)) pending.push_back(awaited);
  }
  return false;
}

std::string Hub::describe_deadlock() const {
  // Ranks in the same wait share a line.
  std::vector<std::pair<std::string, std::vector<int>>> waits;
  std::set<int> returned;
  for (int rank = 0; rank < world_size_; ++rank) {
    if (!ranks_[rank].waiting_in) continue;
    const std::vector<int> awaited = awaited_by(rank);
    for (const int other : awaited) {
      if (ranks_[other].returned) returned.insert(other);
    }
    const std::string wait =
        c10::str("for ", describe_ranks(awaited), " in ", describe(*ranks_[rank].waiting_in, world_size_));
    auto line = std::ranges::find_if(waits, [&](const auto& known) { return known.first == wait; });
    if (line == waits.end()) line = waits.insert(line, {wait, {}});
    line->second.push_back(rank);
  }

  std::string text = "deadlock:";
  for (const auto& [wait, ranks] : waits) {
    text += c10::str("\n  ", describe_ranks(ranks), ranks.size() == 1 ? " waits " : " wait ", wait);
  }
  for (const int rank : returned) text += c10::str("\n  rank ", rank, " has returned");
  return text;
}

void Hub::fail(const std::string& message, const std::exception_ptr& cause) {
  first_cause_ = cause ? cause : std::make_exception_ptr(GroupError(message));
  failure_ = message;
  for (Rank& rank : ranks_) rank.wake.notify_one();
}

}  // namespace isoloss::engine::comm
