// Most kernel faults have no one predictable effect, but each has a condition. It is named if fresh cases fail with
// that condition and pass without it.
#include "isoloss/conformance/diagnosis/hypotheses.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "isoloss/conformance/diagnosis/catalogue.h"

namespace isoloss::conformance {
namespace {

using Edit = std::function<void(LossCase&)>;

struct FailedCall {
  LossFunction& function;
  const LossTrial& trial;
  LossAspect aspect;

  bool fails(const LossTrial& other) const { return judge(other, aspect, function.is_ours()).fails(); }

  // Whether the failed case, edited and with other values, passes.
  bool passes(const Edit& edit) const {
    for (int offset = 0; offset < 3; ++offset) {
      LossCase c = trial.c;
      c.seed += offset;
      edit(c);
      if (fails(function.run(c))) return false;
    }
    return true;
  }

  // Whether the failed case and fresh ones like it show this.
  bool always(const std::function<bool(const LossTrial&, double loss)>& shows) const {
    for (int more = 0; more < 3; ++more) {
      LossCase c = trial.c;
      c.seed += more;
      if (c.strides != Strides::kFar) c.rows += more;
      const LossTrial other = function.run(c);
      if (other.observed.status != Trace::Status::kCompleted) return false;
      const std::vector<double> loss = other.observed.ranks.front().front().numbers("loss");
      if (loss.empty() || loss.size() != other.exact.loss.size() || !shows(other, loss.front())) return false;
    }
    return true;
  }
};

bool input_overwritten(const FailedCall& in) {
  return in.aspect == LossAspect::kInputs && in.trial.observed.status == Trace::Status::kCompleted;
}

bool index_overflow(const FailedCall& in) {
  return in.trial.c.strides == Strides::kFar && in.passes([](LossCase& c) { c.strides = Strides::kPadded; });
}

bool strides_ignored(const FailedCall& in) {
  return in.trial.c.strides != Strides::kDense && in.passes([](LossCase& c) { c.strides = Strides::kDense; });
}

bool non_finite_logits(const FailedCall& in) {
  const auto around = [](double centre) { return [=](LossCase& c) { c.masked = 0, c.centre = centre, c.spread = 3; }; };
  const LossCase& failed = in.trial.c;
  if ((failed.masked > 0 || failed.centre != 0 || failed.spread > 5) && in.passes(around(0))) return true;
  // A spare lane that holds 0 is one more logit. It vanishes beside large ones, and drowns those far below 0.
  LossCase low = failed;
  around(-30)(low);
  return judge(in.function.run(low), LossAspect::kLoss, false).fails() && in.passes(around(30));
}

// For each row that has a gradient, the number by which the observed one is a multiple of the right one. Empty if some
// row's is no multiple.
std::vector<double> factors_of_rows(const LossTrial& trial) {
  if (trial.observed.status != Trace::Status::kCompleted) return {};
  const std::vector<double>& observed = trial.observed.ranks.front().front().weights.at("gradient");
  std::vector<double> factors;
  for (ptrdiff_t row = 0; row < trial.c.rows; ++row) {
    const auto inner = [&](const std::vector<double>& a, const std::vector<double>& b) {
      const ptrdiff_t first = row * trial.c.vocab;
      return std::inner_product(a.begin() + first, a.begin() + first + trial.c.vocab, b.begin() + first, 0.0);
    };
    const double right = inner(trial.exact.gradient, trial.exact.gradient);
    if (right == 0) continue;
    const double factor = inner(observed, trial.exact.gradient) / right;
    if (!(factor * factor * right >= (1 - 1e-6) * inner(observed, observed))) return {};
    factors.push_back(factor);
  }
  return factors;
}

bool are_alike(double a, double b) { return std::abs(a - b) <= 1e-3 * std::abs(a); }

// Each row's gradient is the right one for an upstream gradient that is the same for all rows, and not the given one.
bool upstream_ignored(const FailedCall& in) {
  const LossCase& failed = in.trial.c;
  const bool is_per_row = failed.reduction == "none";
  if ((failed.upstream == 1 && !is_per_row) || judge(in.trial, LossAspect::kLoss, false).fails()) return false;
  std::vector<double> used;
  for (const double upstream : {3.0, is_per_row ? 3.0 : -0.375}) {
    const LossTrial trial =
        in.function.run({.rows = 4, .vocab = 64, .upstream = upstream, .reduction = failed.reduction});
    const std::vector<double> factors = factors_of_rows(trial);
    if (std::ssize(factors) != trial.c.rows) return false;
    const std::vector<double>& given = trial.observed.ranks.front().front().weights.at("upstream");
    for (size_t row = 0; row < factors.size(); ++row) used.push_back(factors[row] * given[is_per_row ? row : 0]);
  }
  return std::ranges::all_of(used, [&](double each) { return are_alike(used.front(), each); });
}

// Long runs of rows share a weight, which differs from run to run, and a single row is right.
bool mean_of_means(const FailedCall& in) {
  if (in.trial.c.reduction != "mean" || in.trial.c.rows == 1) return false;
  if (!in.passes([](LossCase& c) { c.rows = 1 + static_cast<int>(c.shift), c.ignored = 0; })) return false;
  const int rows = std::max(2 * in.trial.c.rows, 2100);
  std::vector<double> factors = factors_of_rows(in.function.run({.rows = rows, .vocab = 64, .ignored = rows / 3}));
  const size_t targets = factors.size();
  factors.erase(std::unique(factors.begin(), factors.end(), are_alike), factors.end());
  return factors.size() > 1 && factors.size() <= targets / 2;
}

// The loss is the right sum over a count that has been rounded to the 8 bits of bf16 or the 11 of fp16.
bool count_rounded(const FailedCall& in) {
  return in.trial.c.reduction == "mean" && std::ranges::any_of(std::array{8, 11}, [&](int bits) {
           const auto rounded = [&](double count) {
             const double unit = std::ldexp(1.0, std::max(0, std::ilogb(count) + 1 - bits));
             return std::nearbyint(count / unit) * unit;
           };
           const double count = in.trial.exact.divisor;
           return count > 1 << bits && rounded(count) != count && in.always([&](const LossTrial& other, double loss) {
             const double sum = other.exact.loss.front() * other.exact.divisor;
             return std::abs((loss * rounded(other.exact.divisor)) - sum) <= 2e-5 * sum;
           });
         });
}

bool ignored_in_mean(const FailedCall& in) {
  const LossCase& failed = in.trial.c;
  if (failed.reduction != "mean" || failed.normalizer != 0 || (failed.ignored == 0 && !failed.weight)) return false;
  const auto divides_by = [&](const std::function<int(const LossCase&)>& count) {
    return in.always([&](const LossTrial& other, double loss) {
      const double predicted = other.exact.loss.front() * other.exact.divisor / count(other.c);
      return std::abs(loss - predicted) <= 1e-5 * std::max(1.0, predicted);
    });
  };
  const auto differs = [&](int count) { return std::abs(count - in.trial.exact.divisor) > 1e-3; };
  const auto all_rows = [](const LossCase& c) { return c.targets() + c.ignored; };
  return (differs(all_rows(failed)) && divides_by(all_rows)) ||
         (differs(failed.targets()) && divides_by(&LossCase::targets));
}

bool shard_as_whole(const FailedCall& in) {
  const auto& ranks = in.trial.observed.ranks;
  if (ranks.size() < 2 || !in.passes([](LossCase& c) { c.shards = 1; })) return false;
  const std::vector<double> first = ranks.front().front().numbers("loss");
  const bool ranks_differ =
      std::ranges::any_of(ranks, [&](const auto& rank) { return rank.front().numbers("loss") != first; });
  return ranks_differ || (in.trial.c.label_smoothing != 0 && in.passes([](LossCase& c) { c.label_smoothing = 0; }));
}

bool loss_low_precision(const FailedCall& in) {
  const Dtype dtype = in.trial.c.dtype;
  const auto is_off_by_a_rounding = [&](const LossTrial& other, double loss) {
    const double size = std::max(other.exact.loss.front(), other.exact.largest_logit);
    return std::abs(loss - other.exact.loss.front()) <= (dtype == Dtype::kBf16 ? 0x1p-6 : 0x1p-9) * size &&
           (judge(other, LossAspect::kLoss, false).fails() || other.c != in.trial.c);
  };
  return dtype != Dtype::kFp32 && in.always(is_off_by_a_rounding) &&
         in.passes([](LossCase& c) { c.dtype = Dtype::kFp32; });
}

}  // namespace

reports::Diagnosis diagnose(LossFunction& function, const LossTrial& trial, LossAspect aspect) {
  // A fault that strikes only past 2^31 also goes away without strides, so its turn comes first.
  constexpr std::pair<const char*, bool (*)(const FailedCall&)> kHypotheses[] = {
      {"input-overwritten", input_overwritten},   {"count-rounded", count_rounded},
      {"loss-low-precision", loss_low_precision}, {"index-overflow", index_overflow},
      {"strides-ignored", strides_ignored},       {"non-finite-logits", non_finite_logits},
      {"ignored-in-mean", ignored_in_mean},       {"upstream-ignored", upstream_ignored},
      {"shard-as-whole", shard_as_whole},         {"mean-of-means", mean_of_means}};
  for (const auto& [id, holds] : kHypotheses) {
    if (!holds({function, trial, aspect})) continue;
    const Fault& fault = fault_named(id);
    return {.causes = {{fault.id, fault.explanation, fault.fix}}};
  }
  return {};
}

}  // namespace isoloss::conformance
