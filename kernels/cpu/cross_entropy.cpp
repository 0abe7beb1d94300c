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
    if (i % (4 * lanes()) == 0) prefetch_later_block(from + i);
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

struct NothingKept {
  HWY_INLINE DropTerms terms(int64_t) const { return {}; }
  HWY_INLINE void set_scale(int64_t, TermScale) const {}
};

template <class T, class Cap, class Kept>
RowStats direct_stats(const RowArgs& args, int64_t row, Cap cap, Kept& kept) {
  const auto logits = args.logits.row<const T>(row);
  OnlineSum online(cap);
  double mean = 0;
  for (int64_t first = 0; first < logits.size; first += block_size()) {
    const int64_t count = std::min(block_size(), logits.size - first);
    kept.set_scale(first, online.add(logits.data + first, count, kept.terms(first)));
    if (args.objective.label_smoothing != 0) mean += block_scaled_sum(logits.data + first, count, share_of_class(args));
  }
  return {online.max(), online.sum(), target_logit(args, row, logits), static_cast<float>(mean)};
}

template <class T>
RowStats staged_stats(const RowArgs& args, int64_t row) {
  const auto logits = args.logits.row<const T>(row);
  HWY_ALIGN float block[kMaxBlock];
  OnlineSum online(Uncapped{});
  double mean = 0;
  for (int64_t first = 0; first < logits.size; first += block_size()) {
    const int64_t count = std::min(block_size(), logits.size - first);
    stage(logits, first, count, args.objective.softcap, block);
    online.add(static_cast<const float*>(block), count, DropTerms{});
    if (args.objective.label_smoothing == 0) continue;
    for (int64_t i = 0; i < count; i += lanes()) {
      store(hn::Mul(hn::Mul(load(block + i), floats(share_of_class(args))), class_weights(args, first + i, count - i)),
            block + i);
    }
    mean += block_scaled_sum(block, count, 1);
  }
  return {online.max(), online.sum(), target_logit(args, row, logits), static_cast<float>(mean)};
}

template <class T, class Kept>
RowStats row_stats(const RowArgs& args, int64_t row, Kept&& kept) {
  if (is_staged(args)) return staged_stats<T>(args, row);
  const float softcap = args.objective.softcap;
  return softcap == 0 ? direct_stats<T>(args, row, Uncapped{}, kept)
                      : direct_stats<T>(args, row, Capped{softcap}, kept);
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

// The exponentials are most of the work, so the one-pass kernel keeps a row's. It writes that row's gradient from them
// while it sums the next row.
template <class T>
class KeptRow {
 public:
  explicit KeptRow(const RowArgs& args) : args_(args), blocks_((args.logits.size - 1) / block_size() + 1) {
    thread_local std::vector<float> scratch;
    scratch.resize(std::max<int64_t>(std::ssize(scratch), args.logits.size + 2 * kMaxLanes));
    terms_ = scratch.data() + elements_before_boundary(scratch.data(), kMaxLanes * sizeof(float));
  }

  HWY_INLINE KeepTerms<T> terms(int64_t first) const {
    return {terms_ + first,
            {blocks_[first / block_size()].factor, gradient_.uniform},
            out_.data ? out_.data + first : nullptr};
  }

  HWY_INLINE void set_scale(int64_t first, TermScale scale) { blocks_[first / block_size()].scale = scale; }

  // All blocks of `row` are summed, which has written the row before it. Its own gradient is now due.
  void advance_to(int64_t row) {
    close();
    gradient_ = row_gradient(args_, row, args_.stats[row]);
    if (!is_finite(gradient_)) return write_gradient<T>(args_, row);
    row_ = row;
    out_ = args_.out.row<T>(row);
    float max = gradient_.max;
    double factor = gradient_.factor;
    for (Block& block : blocks_) {
      if (block.scale.max != max) {
        max = block.scale.max;
        factor = gradient_.factor * std::exp(double{max} - gradient_.max);
      }
      block.factor = static_cast<float>(factor / block.scale.unit);
    }
  }

  void write_last() {
    for (int64_t first = 0; out_.data && first < out_.size; first += block_size()) {
      terms(first).write_all(std::min(block_size(), out_.size - first));
    }
    close();
  }

 private:
  struct Block {
    TermScale scale;  // of the row that is being summed
    float factor;     // of the row that is due
  };

  void close() {
    if (out_.data) write_target(args_, row_, gradient_, out_);
    out_ = {};
  }

  const RowArgs& args_;
  std::vector<Block> blocks_;
  float* terms_ = nullptr;
  // Of the row that is due, if `out_` has data.
  int64_t row_ = 0;
  RowGradient gradient_{};
  Row<T> out_{};
};

void stats_rows(const RowArgs& args, int64_t begin, int64_t end) {
  with_element(args.dtype, [&]<class T>(T) {
    for (int64_t row = begin; row < end; ++row) {
      args.stats[row] = args.targets[row] == kIgnoredRow ? no_stats() : row_stats<T>(args, row, NothingKept{});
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

// Past this length a row's exponentials would no longer stay in the cache.
inline constexpr int64_t kLongestKeptRow = int64_t{1} << 19;

void fused_rows(const RowArgs& args, int64_t begin, int64_t end) {
  const auto in_two_passes = [&](int64_t row) {
    stats_rows(args, row, row + 1);
    gradient_rows(args, row, row + 1);
  };
  if (!is_direct(args) || args.logits.size > kLongestKeptRow) {
    for (int64_t row = begin; row < end; ++row) in_two_passes(row);
    return;
  }
  with_element(args.dtype, [&]<class T>(T) {
    KeptRow<T> kept(args);
    for (int64_t row = begin; row < end; ++row) {
      if (args.targets[row] == kIgnoredRow) {
        in_two_passes(row);
      } else {
        args.stats[row] = row_stats<T>(args, row, kept);
        kept.advance_to(row);
      }
    }
    kept.write_last();
  });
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
