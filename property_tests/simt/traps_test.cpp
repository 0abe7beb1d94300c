// The ops check CPU tensors on the host, so only a direct call reaches the checks that a GPU makes.
#include <gmock/gmock.h>

#include <array>
#include <stdexcept>

#include "isoloss/kernels/backend.h"

namespace isoloss::kernels::cuda {
namespace {

TEST(Traps, ABadLabelOrNormalizerIsNamed) {
  const std::array<int64_t, 3> labels{1, -100, 7};
  std::array<int64_t, 3> targets{};
  Totals totals{};
  TargetArgs args{.objective = {7}, .labels = labels.data(), .rows = 3, .targets = targets.data(), .totals = &totals};
  const auto run = [&] { target_kernels().targets(args, {}); };
  const auto says = [](const char* text) {
    return testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(text));
  };
  EXPECT_THAT(run, says("labels must be in [0, 7) or equal -100, but labels.flatten()[2] is 7"));

  const double normalizer = 0;
  args.objective.vocab_size = 8;
  args.normalizer = &normalizer;
  EXPECT_THAT(run, says("normalizer must be finite and positive, or 0 with no target, but it is 0"));
}

}  // namespace
}  // namespace isoloss::kernels::cuda
