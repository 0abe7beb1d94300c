#pragma once

#include <stdexcept>

namespace isoloss::conformance {

// The run must end now, with what it has. The message says why.
class Interrupted : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// From now on Ctrl-C, SIGTERM and SIGHUP only make throw_if_interrupted throw, so that destructors end the workers and
// remove their files. Another signal, seconds later, ends the process at once.
void catch_interruptions();

// Interrupts the run without a signal, as when a node is lost.
[[noreturn]] void interrupt(const std::string& reason);

void throw_if_interrupted();

}  // namespace isoloss::conformance
