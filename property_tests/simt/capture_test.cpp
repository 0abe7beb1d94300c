// What the ops do while a device records a graph. The meta device stands in for a GPU: it is not the CPU.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "isoloss/kernels/torch/cross_entropy.h"
#include "isoloss/kernels/torch/devices.h"
#include "isoloss/kernels/torch/linear_cross_entropy.h"
#include "isoloss/kernels/torch/multi_tensor.h"

namespace isoloss::ops {
namespace {

bool capturing = false;

TEST(Capture, NoTensorOnTheCpuIsFrozenIntoAGraph) {
  const auto skip = [](const auto&, const kernels::Queue&) {};
  kernels::Backend backend{};
  backend.targets = {skip, skip};
  backend.cross_entropy = {skip, skip, skip};
  register_kernels(c10::kMeta, {backend, [](c10::Device) { return kernels::Queue{}; }, true, [] { return capturing; }});
  const at::Tensor logits = at::empty({3, 3}, at::kMeta);
  const at::Tensor labels = at::empty({3}, logits.options().dtype(at::kLong));
  const at::Tensor number = at::ones({});
  const auto says = [](const char* text) { return testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text)); };
  const auto refuses = says("in a CUDA graph, normalizer must be on meta");
  // A call that passes the checks goes on to ask for the data, of which a meta tensor has none.
  const auto accepts = says("its data is not allocated");
  EXPECT_THAT([&] { cross_entropy(logits, labels, {.normalizer = number}); }, accepts);

  capturing = true;
  EXPECT_THAT([&] { cross_entropy(logits, labels, {.normalizer = number}); }, refuses);
  EXPECT_THAT([&] { cross_entropy(logits, labels, {.normalizer = number.to(at::kMeta)}); }, accepts);
  EXPECT_THAT([&] { cross_entropy_and_grad(logits, labels, {.normalizer = number}); }, refuses);
  EXPECT_THAT([&] { linear_cross_entropy(logits, logits, labels, {}, {.normalizer = number}); }, refuses);
  EXPECT_THAT([&] { unscale_check_norm({logits}, number); }, says("must be on cpu with inverse_scale"));
  EXPECT_THAT([&] { update_scale(number.to(at::kMeta), number.to(at::kInt), number.to(at::kBool)); },
              says("clean_steps must be on meta"));
}

}  // namespace
}  // namespace isoloss::ops
