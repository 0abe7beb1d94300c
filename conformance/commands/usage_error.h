#pragma once

#include <stdexcept>

namespace isoloss::commands {

// Wrong usage. The message is one line, and names the cause and the remedy.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace isoloss::commands
