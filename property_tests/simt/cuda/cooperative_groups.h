#pragma once

// NOLINTBEGIN(readability-identifier-naming)
#include "../simt.h"

namespace cooperative_groups {

struct cluster_group {
  static void barrier_arrive() { isoloss::simt::cluster_arrive(); }

  static void barrier_wait(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    isoloss::simt::cluster_wait(file, line);
  }

  static void sync(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    barrier_arrive();
    barrier_wait(file, line);
  }

  template <class T>
  static T* map_shared_rank(T* shared, unsigned block) {
    return static_cast<T*>(isoloss::simt::in_block(shared, block));
  }
};

inline cluster_group this_cluster() { return {}; }

}  // namespace cooperative_groups
// NOLINTEND(readability-identifier-naming)
