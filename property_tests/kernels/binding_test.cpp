#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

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
  EXPECT_ERROR(cross_entropy(logits_.to(at::kMeta), labels_), "labels must be on meta with logits, but got cpu");
  EXPECT_ERROR(cross_entropy(logits_[0][0], labels_[0][0], {.shift = true}), "[..., T], but got a scalar");
  EXPECT_ERROR(cross_entropy(logits_.to(at::kMeta), labels_.to(at::kMeta)), "no kernels for the device meta");
}

TEST_F(Binding, NamesABadNormalizer) {
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.normalizer = at::zeros({})}), "it is 0 with 6 targets");
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.normalizer = at::ones({2})}), "one number, but got the shape [2]");
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.reduction = Reduction::kSum, .normalizer = at::ones({})}), "got sum");
}

TEST_F(Binding, NamesABadOut) {
  EXPECT_ERROR(cross_entropy_and_grad(logits_, labels_, {}, 1, logits_.to(at::kHalf)), "Float, but got Half");
  EXPECT_ERROR(cross_entropy_and_grad(logits_, labels_, {}, 1, logits_[0]), "but got [3, 5]");
  EXPECT_ERROR(cross_entropy_and_grad(logits_, labels_, {}, 1, at::_neg_view(logits_)), "out must not be a negated");
  EXPECT_ERROR(cross_entropy_and_grad(at::_neg_view(logits_), labels_), "logits must not be a negated");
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
  torch::jit::Stack stack{logits_.requires_grad_(), labels_, -100, "sum", true, {}, {}, 0.0, 0.0, {}, false};
  c10::Dispatcher::singleton().findSchemaOrThrow("isoloss::cross_entropy", "").callBoxed(stack);
  EXPECT_FLOAT_EQ(stack[0].toTensor().item<float>(), 4 * std::log(5.f));
  stack[0].toTensor().backward();
  EXPECT_FLOAT_EQ(logits_.grad()[0][0][1].item<float>(), -0.8f);
}

TEST_F(Binding, NamesBadOptions) {
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.weight = at::ones({4})}),
               "weight must have the shape [5], but got [4]");
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.weight = at::ones({5}).requires_grad_()}), "weight gets no gradient");
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.label_smoothing = 1.5}), "in [0, 1], but got 1.5");
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.z_loss = NAN}), "z_loss must be finite");
  EXPECT_ERROR(cross_entropy(logits_, labels_, {.softcap = 0}), "softcap must be finite and positive, but got 0");
}

TEST_F(Binding, AnInPlaceBackwardReusesTheLogitsOnce) {
  const at::Tensor logits = logits_.requires_grad_() + 1;
  const void* gradient = nullptr;
  logits.register_hook([&](const at::Tensor& of_logits) { gradient = of_logits.const_data_ptr(); });
  const at::Tensor loss = cross_entropy(logits, labels_, {.inplace_backward = true});
  const at::Tensor other_use = logits.square().sum();
  EXPECT_TRUE(logits.eq(1).all().item<bool>());
  loss.backward({}, true);
  EXPECT_EQ(gradient, logits.const_data_ptr());
  EXPECT_ERROR(loss.backward(), "cross_entropy: with inplace_backward=True there can be only one backward pass");
  EXPECT_ERROR(other_use.backward(), "modified by an inplace operation");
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
