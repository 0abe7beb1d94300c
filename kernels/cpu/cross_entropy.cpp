#include "isoloss/kernels/cpu/cross_entropy.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "isoloss/kernels/cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "isoloss/kernels/cpu/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isoloss::kernels::cpu::HWY_NAMESPACE {

template <class T>
SoftmaxState forward_row(const CrossEntropyArgs& args, int64_t row, double& loss) {
  loss = 0;
  if (args.targets[row] == kIgnoredRow) return {};
  const auto logits = row_at<const T>(args.logits, row);
  const SoftmaxState state = softmax_state(logits);
  loss = (double{state.max} - load_one(logits, args.targets[row])) + std::log(double{state.sum});
  return state;
}

template <class T>
void write_zeros(Row<T> out) {
  if (out.stride == 1) {
    std::fill_n(out.data, out.size, T{});
  } else {
    for (int64_t i = 0; i < out.size; ++i) out.data[i * out.stride] = T{};
  }
}

template <class T>
void backward_row(const CrossEntropyArgs& args, int64_t row, SoftmaxState state, const CrossEntropyGradient& gradient) {
  const auto out = row_at<T>(gradient.out, row);
  const int64_t target = args.targets[row];
  if (target == kIgnoredRow) return write_zeros(out);
  const auto logits = row_at<const T>(args.logits, row);
  const double scale = gradient.row_scales ? gradient.scale * gradient.row_scales[row] : gradient.scale;
  // Read first, since `out` may be the logits.
  const double probability = std::exp(double{load_one(logits, target)} - state.max) / state.sum;
  write_softmax(logits, state, scale, out);
  store_one(static_cast<float>((probability - 1) * scale), out, target);
}

void forward_rows(const CrossEntropyArgs& args, double* losses, SoftmaxState* states, int64_t begin, int64_t end) {
  with_element(args.dtype, [&]<class T>(T) {
    for (int64_t row = begin; row < end; ++row) states[row] = forward_row<T>(args, row, losses[row]);
  });
}

void backward_rows(const CrossEntropyArgs& args, const SoftmaxState* states, const CrossEntropyGradient& gradient,
                   int64_t begin, int64_t end) {
  with_element(args.dtype, [&]<class T>(T) {
    for (int64_t row = begin; row < end; ++row) backward_row<T>(args, row, states[row], gradient);
  });
}

void fused_rows(const CrossEntropyArgs& args, double* losses, const CrossEntropyGradient& gradient, int64_t begin,
                int64_t end) {
  with_element(args.dtype, [&]<class T>(T) {
    for (int64_t row = begin; row < end; ++row) {
      backward_row<T>(args, row, forward_row<T>(args, row, losses[row]), gradient);
    }
  });
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace isoloss::kernels::cpu {

HWY_EXPORT(forward_rows);
HWY_EXPORT(backward_rows);
HWY_EXPORT(fused_rows);
HWY_EXPORT(target_name);

void cross_entropy_forward(const CrossEntropyArgs& args, double* losses, SoftmaxState* states, int64_t begin,
                           int64_t end) {
  HWY_DYNAMIC_DISPATCH(forward_rows)(args, losses, states, begin, end);
}

void cross_entropy_backward(const CrossEntropyArgs& args, const SoftmaxState* states,
                            const CrossEntropyGradient& gradient, int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(backward_rows)(args, states, gradient, begin, end);
}

void cross_entropy_and_grad(const CrossEntropyArgs& args, double* losses, const CrossEntropyGradient& gradient,
                            int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(fused_rows)(args, losses, gradient, begin, end);
}

const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace isoloss::kernels::cpu
#endif
