#pragma once

#include <vector>

namespace isoloss::conformance {

// How a case's ranks are laid out. The ranks of one stage are neighbours, and hold its replicas in order.
struct Mesh {
  int stages = 1;
  int replicas = 1;

  int size() const { return stages * replicas; }
  int rank_of(int stage, int replica) const { return (stage * replicas) + replica; }

  // The ranks that run the same stage as this one, and those that run the same replica. Both include the rank itself.
  std::vector<int> along_replicas(int rank) const {
    std::vector<int> ranks(replicas);
    for (int replica = 0; replica < replicas; ++replica) ranks[replica] = rank_of(rank / replicas, replica);
    return ranks;
  }
  std::vector<int> along_stages(int rank) const {
    std::vector<int> ranks(stages);
    for (int stage = 0; stage < stages; ++stage) ranks[stage] = rank_of(stage, rank % replicas);
    return ranks;
  }
};

}  // namespace isoloss::conformance
