#include <hwy/highway.h>

#include "flavours.h"
#include "isoloss/kernels/backend.h"

namespace isoloss::ops {

std::vector<std::string> flavours() {
  hwy::SetSupportedTargetsForTest(0);
  std::vector<std::string> names;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) names.emplace_back(hwy::TargetName(target));
  return names;
}

void use_flavour(const std::string& name) {
  hwy::SetSupportedTargetsForTest(0);
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (name == hwy::TargetName(target)) hwy::SetSupportedTargetsForTest(target);
  }
  ASSERT_EQ(kernels::cpu::instruction_set(), name);
}

bool is_emulated() { return false; }

}  // namespace isoloss::ops
