#pragma once

#include <span>
#include <string_view>

namespace isoloss::conformance {

// A way in which training code has gone wrong in the field. The ids are public.
struct Fault {
  const char* id;
  const char* explanation;
  const char* fix;
};

std::span<const Fault> all_faults();
const Fault& fault_named(std::string_view id);

}  // namespace isoloss::conformance
