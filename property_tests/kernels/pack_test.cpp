#include "isoloss/kernels/torch/pack.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <vector>

#include "flavours.h"
#include "isoloss/kernels/torch/devices.h"

namespace isoloss::ops {
namespace {

class Pack : public Flavoured {};

at::Tensor bits(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options()).copy_(tensor.detach()).view(-1).view(at::kByte);
}

// Random bits, so NaNs with payloads occur, under any strides: with gaps, permuted, overlapping or 0.
at::Tensor draw_tensor() {
  const at::ScalarType dtype = *rc::gen::element(at::kBool, at::kChar, at::kInt, at::kLong, at::kHalf, at::kBFloat16,
                                                 at::kFloat, at::kDouble, at::kComplexDouble);
  std::vector<int64_t> sizes(*range(0, 5));
  std::vector<int64_t> strides(sizes.size());
  int64_t dense = 1;
  for (size_t d = sizes.size(); d-- > 0; dense *= sizes[d]) {
    sizes[d] = *rc::gen::element(0, 1, 1, 2, 2, 3, 3, 5);
    strides[d] = *range(0, 2) ? dense : *range(0, 9);
  }
  const at::Tensor memory = at::randint(dtype == at::kBool ? 2 : 256, {16 * 1024}, at::kByte).view(dtype);
  at::Tensor tensor = memory.as_strided(sizes, strides, *range(0, 3)).detach();
  if (tensor.is_floating_point() && *range(0, 2)) tensor.requires_grad_();
  return tensor;
}

TEST_P(Pack, UnpackGivesBackEveryBit) {
  at::manual_seed(0);
  EXPECT_TRUE(rc::check([] {
    std::vector<at::Tensor> sent(*range(0, 8));
    for (at::Tensor& tensor : sent) tensor = *range(0, 8) ? draw_tensor() : at::Tensor();
    const std::vector<at::Tensor> got = unpack(pack(sent, at::kCPU));
    RC_ASSERT(got.size() == sent.size());
    for (size_t i = 0; i < sent.size(); ++i) {
      RC_ASSERT(got[i].defined() == sent[i].defined());
      if (!sent[i].defined()) continue;
      RC_ASSERT(got[i].sizes().equals(sent[i].sizes()) && got[i].scalar_type() == sent[i].scalar_type());
      RC_ASSERT(got[i].requires_grad() == sent[i].requires_grad());
      RC_ASSERT(got[i].numel() == 0 || bits(got[i]).equal(bits(sent[i])));
    }
  }));
}

// Lazy conjugation and negation take the ATen path.
TEST_P(Pack, BothPathsMakeTheSameMessage) {
  const at::Tensor conjugate = at::randn({3, 5}, at::kComplexFloat).t().conj();
  const at::Tensor negative = at::imag(conjugate);
  ASSERT_TRUE(conjugate.is_conj() && negative.is_neg());
  EXPECT_TRUE(
      pack({conjugate, negative}, at::kCPU).equal(pack({conjugate.resolve_conj(), negative.resolve_neg()}, at::kCPU)));
}

TEST_P(Pack, TheKernelUnpacksIntoStridesAndNowhereElse) {
  const std::vector<int16_t> packed{1, 2, 3, 4, 5, 6};
  const std::vector<int64_t> sizes{2, 3}, strides{1, 3};
  std::vector<int16_t> memory(9);
  const OnDevice device("unpack", at::kCPU);
  device->pack.unpack(reinterpret_cast<const std::byte*>(packed.data()), {sizes, strides, 2},
                      reinterpret_cast<std::byte*>(memory.data()), device.queue());
  EXPECT_THAT(memory, testing::ElementsAre(1, 4, 0, 2, 5, 0, 3, 6, 0));
}

TEST_P(Pack, RefusesBadInput) {
  const auto raises = [](const char* text) { return testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text)); };
  EXPECT_THAT([] { pack({at::ones({2}), at::ones({2}).to_sparse()}, at::kCPU); }, raises("tensors[1]"));
  EXPECT_THAT([] { unpack(at::ones({16})); }, raises("vector of bytes"));
  const at::Tensor message = pack({at::ones({3, 3}), at::ones({}, at::kBool)}, at::kCPU);
  for (int64_t size = 0; size < message.numel(); ++size) {
    EXPECT_THAT([&] { unpack(message.narrow(0, 0, size)); }, raises("must come from `pack`"));
  }
  message.view(at::kLong)[4].fill_(int64_t{1} << 62);
  EXPECT_THAT([&] { unpack(message); }, raises("must come from `pack`"));
}

TEST_P(Pack, TakesLongTensorsAndManyDimensions) {
  const at::Tensor values = at::arange(3 << 12, at::kInt);
  const std::vector<at::Tensor> sent{values, values.view({3, -1}).slice(1, 1),
                                     values.view({3, 4, 4, 4, 4, 4, 2, 2}).permute({7, 6, 5, 4, 3, 2, 1, 0})};
  const std::vector<at::Tensor> got = unpack(pack(sent, at::kCPU));
  for (size_t i = 0; i < sent.size(); ++i) EXPECT_TRUE(got[i].equal(sent[i])) << i;
}

ISOLOSS_FOR_EVERY_FLAVOUR(Pack, at::kFloat);

}  // namespace
}  // namespace isoloss::ops
