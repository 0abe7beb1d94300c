#include <hwy/highway.h>

#include <cstdlib>
#include <string_view>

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

// This style starts the program anew, so that it reads the variable.
TEST(InstructionSetsDeathTest, TorchsSwitchLeavesOutAvx512) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  hwy::SetSupportedTargetsForTest(0);  // undoes the choice that listing the flavours has made
  setenv("ATEN_CPU_CAPABILITY", "avx2", 1);
  EXPECT_EXIT(std::_Exit(std::string_view(kernels::cpu::instruction_set()).starts_with("AVX3")),
              testing::ExitedWithCode(0), "");
  unsetenv("ATEN_CPU_CAPABILITY");
}

}  // namespace isoloss::ops
