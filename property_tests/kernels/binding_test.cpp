#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cmath>
#include <mutex>
#include <set>
#include <thread>

#include "isoloss/kernels/torch/cross_entropy.h"
#include "isoloss/kernels/torch/threads.h"

namespace isoloss::ops {
namespace {

#define EXPECT_ERROR(call, text) \
  EXPECT_THAT([&] { call; }, testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text)))

class Binding : public testing::Test {
 protected:
  at::Tensor logits_ = at::zeros({2, 3, 5});
  at::Tensor labels_ = at::ones({2, 3}, at::kLong);
};

TEST_F(Binding, NamesABadLabelBeforeWriting) {
  labels_[1][2] = 5;
  EXPECT_ERROR(cross_entropy(logits_, labels_),
               "cross_entropy: labels must be in [0, 5) or equal -100, but labels[1, 2] is 5");
  labels_[1][2] = -1;
  EXPECT_ERROR(cross_entropy_and_grad(logits_, labels_, {.shift = true}, 1, logits_), "labels[1, 2] is -1");
  EXPECT_FALSE(logits_.any().item<bool>());
}

TEST_F(Binding, NamesBadTensors) {
  EXPECT_ERROR(cross_entropy(logits_.to(at::kDouble), labels_), "or float16, but got Double");
  EXPECT_ERROR(cross_entropy(logits_, labels_.to(at::kInt)), "int64, but got Int");
  EXPECT_ERROR(cross_entropy(logits_, labels_.t()), "shape [2, 3] to match logits [2, 3, 5], but got [3, 2]");
  EXPECT_ERROR(cross_entropy(logits_.narrow(2, 0, 0), labels_), "V > 0, but got [2, 3, 0]");
  EXPECT_ERROR(cross_entropy(logits_.to(at::kMeta), labels_), "on the CPU, but got device meta");
  EXPECT_ERROR(cross_entropy(logits_[0][0], labels_[0][0], {.shift = true}), "[..., T, V], but got [5]");
}

TEST_F(Binding, NamesABadNormalizer) {
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.normalizer = at::zeros({})}), "it is 0 with 6 targets");
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.normalizer = at::ones({2})}), "one number, but got the shape [2]");
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.reduction = Reduction::kSum, .normalizer = at::ones({})}), "got sum");
}

TEST_F(Binding, NamesABadOut) {
  EXPECT_ERROR(cross_entropy_and_grad(logits_, labels_, {}, 1, logits_.to(at::kHalf)), "Float, but got Half");
  EXPECT_ERROR(cross_entropy_and_grad(logits_, labels_, {}, 1, logits_[0]), "but got [3, 5]");
  EXPECT_ERROR(cross_entropy_and_grad(logits_, labels_, {}, 1, at::zeros({5}).expand({2, 3, 5})), "overlap itself");
  EXPECT_ERROR(cross_entropy_and_grad(logits_.slice(2, 1), labels_, {}, 1, logits_.slice(2, 0, 4)), "lie apart");
}

TEST_F(Binding, TheMeanOfNothingIsZero) {
  EXPECT_EQ(cross_entropy(logits_, labels_ * -100, {.normalizer = at::zeros({})}).item<float>(), 0);
  EXPECT_EQ(cross_entropy(logits_.narrow(1, 0, 0), labels_.narrow(1, 0, 0), {.shift = true}).item<float>(), 0);
}

TEST_F(Binding, BackwardRefusesOverwrittenLogits) {
  const at::Tensor loss = cross_entropy(logits_.requires_grad_(), labels_);
  cross_entropy_and_grad(logits_, labels_, {}, 1, logits_);
  EXPECT_ERROR(loss.backward(), "modified by an inplace operation");
}

TEST_F(Binding, ASecondDerivativeRaises) {
  cross_entropy(logits_.requires_grad_(), labels_).backward({}, true, true);
  EXPECT_ERROR(logits_.grad().sum().backward(), "not implemented");
  logits_.mutable_grad().reset();
}

TEST_F(Binding, IsRegisteredWithAutograd) {
  torch::jit::Stack stack{logits_.requires_grad_(), labels_, -100, "sum", true, c10::IValue()};
  c10::Dispatcher::singleton().findSchemaOrThrow("isoloss::cross_entropy", "").callBoxed(stack);
  EXPECT_FLOAT_EQ(stack[0].toTensor().item<float>(), 4 * std::log(5.f));
  stack[0].toTensor().backward();
  EXPECT_FLOAT_EQ(logits_.grad()[0][0][1].item<float>(), -0.8f);
}

// Three rows lie 2^31 elements apart, and only the last is on a readable page.
TEST_F(Binding, UsesWideOffsetsAndReadsNoIgnoredRow) {
  constexpr int64_t kStride = int64_t{1} << 31;
  constexpr size_t kBytes = (2 * kStride + 5) * sizeof(float);
  auto* memory = static_cast<float*>(mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_NE(memory, MAP_FAILED);
  ASSERT_EQ(mprotect(memory + 2 * kStride, 5 * sizeof(float), PROT_READ), 0);
  const auto [loss, gradient] =
      cross_entropy_and_grad(at::from_blob(memory, {3, 5}, {kStride, 1}), at::tensor({-100, -100, 4}, at::kLong));
  EXPECT_FLOAT_EQ(loss.item<float>(), std::log(5.f));
  EXPECT_FLOAT_EQ(gradient[2][4].item<float>(), -0.8f);
  munmap(memory, kBytes);
}

size_t threads_used(int64_t rows, int64_t row_size) {
  std::mutex mutex;
  std::set<std::thread::id> threads;
  parallel_rows(rows, row_size, [&](int64_t, int64_t) {
    const std::lock_guard lock(mutex);
    threads.insert(std::this_thread::get_id());
  });
  return threads.size();
}

TEST_F(Binding, ThreadsFollowTorch) {
  for (const int count : {3, 1, 2}) {
    at::set_num_threads(count);
    EXPECT_EQ(threads_used(64, 32000), count);
    EXPECT_EQ(threads_used(64, 32), 1);
  }
}

}  // namespace
}  // namespace isoloss::ops
