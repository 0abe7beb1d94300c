#pragma once

#include <stdexcept>

namespace isoloss::engine {

// An in-process run cannot go on: its ranks are deadlocked, their calls do not match, or one of them has failed.
class GroupError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace isoloss::engine
