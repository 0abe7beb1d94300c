// A row is cut into blocks that fit the first-level cache, and its softmax is found online, in one read of memory.
//
// Dense rows are computed where they lie. Rows with gaps, and smoothing together with class weights or a softcap, are
// first staged block by block as capped fp32 logits in the cache, which costs instructions but no traffic.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "isoloss/kernels/backend.h"
#include "isoloss/kernels/cross_entropy_math.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "isoloss/kernels/cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "isoloss/kernels/cpu/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isoloss::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kMaxBlock = kBlockVectors * kMaxLanes;

struct OnlineSum {
  float max = no_stats().max;
  double sum = 0;

  template <bool kKeep, class T, class Cap>
  HWY_INLINE void add(const T* block, int64_t count, Cap cap, float* kept) {
    if (const float higher = hn::GetLane(cap(floats(block_max(block, count)))); higher > max) {
      if (sum != 0) sum *= std::exp(double{max} - higher);
      max = higher;
    }
    sum += block_sum_exp<kKeep>(block, count, cap, max, kept);
  }
};

HWY_INLINE Floats capped(Floats z, float softcap) { return softcap == 0 ? z : Capped{softcap}(z); }

HWY_INLINE bool is_staged(const RowArgs& args) {
  const Objective& objective = args.objective;
  return args.logits.stride != 1 || (objective.label_smoothing != 0 && (objective.weight || objective.softcap != 0));
}

// Fills whole vectors of `block`; lanes past `count` hold 0.
template <class T>
HWY_INLINE void stage(Row<const T> row, int64_t first, int64_t count, float softcap, float* block) {
  T gathered[kMaxBlock];
  const T* const from = dense_block(row, first, count, gathered);
  int64_t i = 0;
  for (; i + lanes() <= count; i += lanes()) {
    if (i % (4 * lanes()) == 0) prefetch_next_block(from + i);
    store(capped(load(from + i), softcap), block + i);
  }
  if (i < count) store(capped(load_part(from + i, count - i, 0), softcap), block + i);
}

// The weights of the next `count` classes, or of as many as a vector holds.
HWY_INLINE Floats class_weights(const RowArgs& args, int64_t column, int64_t count) {
  if (!args.objective.weight) return floats(1);
  const float* const from = args.objective.weight + args.first_class + column;
  return count >= lanes() ? load(from) : load_part(from, count, 0);
}

HWY_INLINE float share_of_class(const RowArgs& args) { return 1 / static_cast<float>(args.objective.vocab_size); }

template <class T>
HWY_INLINE float target_logit(const RowArgs& args, int64_t row, Row<const T> logits) {
  const int64_t column = args.targets[row] - args.first_class;
  if (column < 0 || column >= logits.size) return 0;
  return hn::GetLane(capped(floats(load_one(logits.data + column * logits.stride)), args.objective.softcap));
}

// With kKeep, `kept` gets the row's terms and `block_maxima` the maximum that each block's were taken against.
template <bool kKeep, class T, class Cap>
RowStats direct_stats(const RowArgs& args, int64_t row, Cap cap, float* kept, float* block_maxima) {
  const auto logits = args.logits.row<const T>(row);
  OnlineSum online;
  double mean = 0;
  for (int64_t first = 0; first < logits.size; first += block_size()) {
    const int64_t count = std::min(block_size(), logits.size - first);
    online.add<kKeep>(logits.data + first, count, cap, kKeep ? kept + first : nullptr);
    if (kKeep) *block_maxima++ = online.max;
    if (args.objective.label_smoothing != 0) mean += block_scaled_sum(logits.data + first, count, share_of_class(args));
  }
  return {online.max, static_cast<float>(online.sum), target_logit(args, row, logits), static_cast<float>(mean)};
}

template <class T>
RowStats staged_stats(const RowArgs& args, int64_t row) {
  const auto logits = args.logits.row<const T>(row);
  HWY_ALIGN float block[kMaxBlock];
  OnlineSum online;
  double mean = 0;
  for (int64_t first = 0; first < logits.size; first += block_size()) {
    const int64_t count = std::min(block_size(), logits.size - first);
    stage(logits, first, count, args.objective.softcap, block);
    online.add<false>(static_cast<const float*>(block), count, Uncapped{}, nullptr);
    if (args.objective.label_smoothing == 0) continue;
    for (int64_t i = 0; i < count; i += lanes()) {
      store(hn::Mul(hn::Mul(load(block + i), floats(share_of_class(args))), class_weights(args, first + i, count - i)),
            block + i);
    }
    mean += block_scaled_sum(block, count, 1);
  }
  return {online.max, static_cast<float>(online.sum), target_logit(args, row, logits), static_cast<float>(mean)};
}

template <bool kKeep, class T>
RowStats row_stats(const RowArgs& args, int64_t row, float* kept = nullptr, float* block_maxima = nullptr) {
  if (is_staged(args)) return staged_stats<T>(args, row);
  const float softcap = args.objective.softcap;
  return softcap == 0 ? direct_stats<kKeep, T>(args, row, Uncapped{}, kept, block_maxima)
                      : direct_stats<kKeep, T>(args, row, Capped{softcap}, kept, block_maxima);
}

template <class T>
void write_staged(const RowArgs& args, Row<const T> logits, RowGradient gradient, Row<T> out) {
  const float softcap = args.objective.softcap;
  HWY_ALIGN float block[kMaxBlock];
  T scattered[kMaxBlock];
  for (int64_t first = 0; first < logits.size; first += block_size()) {
    const int64_t count = std::min(block_size(), logits.size - first);
    stage(logits, first, count, softcap, block);
    T* const to = out.stride == 1 ? out.data + first : scattered;
    for (int64_t i = 0; i < count; i += lanes()) {
      const Floats z = load(block + i);
      Floats value = hn::Mul(exp_nonpositive(hn::Sub(z, floats(gradient.max))), floats(gradient.factor));
      if (gradient.uniform != 0) {
        value = hn::NegMulAdd(floats(gradient.uniform), class_weights(args, first + i, count - i), value);
      }
      if (softcap != 0) value = Capped{softcap}.times_slope(value, z);
      count - i >= lanes() ? store(value, to + i) : store_part(value, to + i, count - i);
    }
    for (int64_t i = 0; out.stride != 1 && i < count; ++i) out.data[(first + i) * out.stride] = scattered[i];
  }
}

HWY_INLINE bool is_direct(const RowArgs& args) { return !is_staged(args) && args.out.stride == 1; }

HWY_INLINE bool is_finite(const RowGradient& gradient) {
  return std::isfinite(gradient.factor) && std::isfinite(gradient.uniform);
}

template <class T>
HWY_INLINE void write_target(const RowArgs& args, int64_t row, const RowGradient& gradient, Row<T> out) {
  const int64_t column = args.targets[row] - args.first_class;
  if (column < 0 || column >= out.size) return;
  const float slope = softcap_slope(args.stats[row].target, args.objective.softcap);
  store_part(floats(gradient.at_target * slope), out.data + column * out.stride, 1);
}

template <class T>
void write_gradient(const RowArgs& args, int64_t row) {
  const auto logits = args.logits.row<const T>(row);
  const auto out = args.out.row<T>(row);
  const RowGradient gradient = row_gradient(args, row, args.stats[row]);
  const Line line{gradient.factor, gradient.uniform};
  if (!is_direct(args) || !is_finite(gradient)) {
    write_staged(args, logits, gradient, out);
  } else if (args.objective.softcap == 0) {
    write_softmax(logits.data, logits.size, Uncapped{}, gradient.max, line, out.data);
  } else {
    write_softmax(logits.data, logits.size, Capped{args.objective.softcap}, gradient.max, line, out.data);
  }
  write_target(args, row, gradient, out);
}

// The exponentials are most of the work, so the first pass keeps them for the second. Past this length they would no
// longer stay in the cache.
inline constexpr int64_t kLongestKeptRow = int64_t{1} << 19;

template <class T>
void fused_row(const RowArgs& args, int64_t row, float* kept, float* block_maxima) {
  const auto out = args.out.row<T>(row);
  args.stats[row] = row_stats<true, T>(args, row, kept, block_maxima);
  const RowGradient gradient = row_gradient(args, row, args.stats[row]);
  if (!is_finite(gradient)) return write_gradient<T>(args, row);

  // Writing asks nothing of memory, so half of the next row is fetched meanwhile. More would push this one out of L2.
  const bool is_followed = row + 1 < args.rows && args.targets[row + 1] != kIgnoredRow;
  const T* next = is_followed ? args.logits.row<const T>(row + 1).data : nullptr;

  // Backwards, since the last blocks are the likeliest to be in the nearest cache.
  float max = gradient.max;
  float factor = gradient.factor;
  for (int64_t block = (out.size + block_size() - 1) / block_size(); block-- > 0;) {
    if (block_maxima[block] != max) {
      max = block_maxima[block];
      factor = static_cast<float>(gradient.factor * std::exp(double{max} - gradient.max));
    }
    const int64_t first = block * block_size();
    const int64_t count = std::min(block_size(), out.size - first);
    if (is_followed) next = prefetch_to_l2(next, count / 2);
    write_kept(kept + first, count, {factor, gradient.uniform}, out.data + first);
  }
  write_target(args, row, gradient, out);
}

void stats_rows(const RowArgs& args, int64_t begin, int64_t end) {
  with_element(args.dtype, [&]<class T>(T) {
    for (int64_t row = begin; row < end; ++row) {
      args.stats[row] = args.targets[row] == kIgnoredRow ? no_stats() : row_stats<false, T>(args, row);
    }
  });
}

void gradient_rows(const RowArgs& args, int64_t begin, int64_t end) {
  with_element(args.dtype, [&]<class T>(T) {
    for (int64_t row = begin; row < end; ++row) {
      args.targets[row] == kIgnoredRow ? write_zeros(args.out.row<T>(row)) : write_gradient<T>(args, row);
    }
  });
}

void fused_rows(const RowArgs& args, int64_t begin, int64_t end) {
  const int64_t size = args.logits.size;
  const bool keeps = is_direct(args) && size <= kLongestKeptRow;
  const int64_t blocks = keeps ? size / block_size() + 1 : 0;
  thread_local std::vector<float> scratch;
  scratch.resize(std::max<int64_t>(std::ssize(scratch), blocks * (block_size() + 1) + kMaxLanes));
  float* const kept = scratch.data() + elements_before_boundary(scratch.data(), kMaxLanes * sizeof(float));
  for (int64_t row = begin; row < end; ++row) {
    if (keeps && args.targets[row] != kIgnoredRow) {
      with_element(args.dtype, [&]<class T>(T) { fused_row<T>(args, row, kept, kept + blocks * block_size()); });
    } else {
      stats_rows(args, row, row + 1);
      gradient_rows(args, row, row + 1);
    }
  }
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace isoloss::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace isoloss::kernels::cpu {

HWY_EXPORT(stats_rows);
HWY_EXPORT(gradient_rows);
HWY_EXPORT(fused_rows);
HWY_EXPORT(target_name);

namespace {

// Torch's switch holds all our kernels to AVX2 too. A better instruction set has a lower bit.
[[maybe_unused]] const bool kHeldToAvx2 = [] {
  const char* const capability = std::getenv("ATEN_CPU_CAPABILITY");
  const bool asked = HWY_ARCH_X86 && capability && std::string_view(capability) == "avx2";
  if (asked) hwy::DisableTargets(HWY_AVX2 - 1);
  return asked;
}();

void each_row(void (*rows)(const RowArgs&, int64_t, int64_t), const RowArgs& args, const Queue& queue) {
  queue.parallel(args.rows, args.logits.size, [&](int64_t begin, int64_t end) { rows(args, begin, end); });
}

}  // namespace

CrossEntropyKernels cross_entropy_kernels() {
  return {[](const RowArgs& args, const Queue& queue) { each_row(HWY_DYNAMIC_DISPATCH(stats_rows), args, queue); },
          [](const RowArgs& args, const Queue& queue) { each_row(HWY_DYNAMIC_DISPATCH(gradient_rows), args, queue); },
          [](const RowArgs& args, const Queue& queue) { each_row(HWY_DYNAMIC_DISPATCH(fused_rows), args, queue); }};
}

const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace isoloss::kernels::cpu
#endif
