// A row is read for its maximum, for its sums and for its gradient. After the first time it is in the cache.
#include <algorithm>
#include <cstdint>

#include "isoloss/kernels/backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "isoloss/kernels/cpu/policy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "isoloss/kernels/cpu/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isoloss::kernels::cpu::HWY_NAMESPACE {

struct Exponent {
  float max;
  float inverse_temperature;

  HWY_INLINE Floats operator()(Floats z) const {
    return at_least(kLeastExponent, hn::Mul(hn::Sub(z, floats(max)), floats(inverse_temperature)));
  }
};

template <class T>
PolicySums policy_sums(Row<T> logits, Exponent exponent) {
  PolicySums sums{};
  for (int64_t first = 0; first < logits.size; first += block_size()) {
    const int64_t end = std::min(logits.size, first + block_size());
    Floats terms = floats(0);
    Floats weighted = terms;
    const auto add = [&](Floats z) HWY_ATTR {
      const Floats x = exponent(z);
      const Floats term = exp_nonpositive(x);
      terms = hn::Add(terms, term);
      weighted = hn::MulAdd(term, x, weighted);
    };
    int64_t i = first;
    for (; i + lanes() <= end; i += lanes()) add(load(logits.data + i));
    if (i < end) add(load_part(logits.data + i, end - i, kMinusInfinity));
    sums.terms += hn::GetLane(hn::SumOfLanes(kFloats, terms));
    sums.weighted += hn::GetLane(hn::SumOfLanes(kFloats, weighted));
  }
  return sums;
}

template <class T>
void policy_row(const PolicyArgs& args, int64_t row) {
  const Row<T> logits = args.logits.row<T>(row);
  if (args.targets[row] == kIgnoredRow) {
    std::fill_n(args.results + 2 * row, 2, 0);
    if (args.upstream) write_zeros(logits);
    return;
  }
  const Exponent exponent{block_max(static_cast<const T*>(logits.data), logits.size), args.inverse_temperature};
  const PolicySums sums = policy_sums(logits, exponent);
  T* const target = logits.data + args.targets[row];
  const float at_target = (load_one(target) - exponent.max) * args.inverse_temperature;
  write_policy_results(args, row, sums, at_target);
  if (!args.upstream) return;

  const PolicyGradient gradient = policy_gradient(args, row, sums);
  const auto value = [&](Floats z) HWY_ATTR {
    const Floats x = exponent(z);
    return hn::Mul(exp_nonpositive(x), hn::MulAdd(floats(gradient.slope), x, floats(gradient.constant)));
  };
  int64_t i = 0;
  for (; i + lanes() <= logits.size; i += lanes()) store(value(load(logits.data + i)), logits.data + i);
  store_part(value(load_part(logits.data + i, logits.size - i, kMinusInfinity)), logits.data + i, logits.size - i);
  store_part(floats(gradient.at_target(at_target)), target, 1);
}

void policy_rows(const PolicyArgs& args, int64_t begin, int64_t end) {
  with_element(args.dtype, [&]<class T>(T) {
    for (int64_t row = begin; row < end; ++row) policy_row<T>(args, row);
  });
}

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace isoloss::kernels::cpu {

HWY_EXPORT(policy_rows);

PolicyKernels policy_kernels() {
  return {[](const PolicyArgs& args, const Queue& queue) {
    const auto rows = HWY_DYNAMIC_DISPATCH(policy_rows);
    queue.parallel(args.rows, args.logits.size, [&](int64_t begin, int64_t end) { rows(args, begin, end); });
  }};
}

}  // namespace isoloss::kernels::cpu
#endif
