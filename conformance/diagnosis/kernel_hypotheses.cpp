// Most kernel faults have no one predictable effect, but each has a condition. It is named if fresh cases fail with
// that condition and pass without it.
#include "isoloss/conformance/diagnosis/kernel_hypotheses.h"

#include <cmath>
#include <functional>

#include "isoloss/conformance/diagnosis/catalogue.h"

namespace isoloss::conformance {
namespace {

using Edit = std::function<void(LossCase&)>;

struct Inquiry {
  LossFunction& function;
  const LossTrial& trial;
  LossAspect aspect;

  bool fails(const LossTrial& other) const { return judge(other, aspect, function.is_ours()).fails; }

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
      if (other.observed.status != Observation::Status::kCompleted) return false;
      const std::vector<double> loss = other.observed.ranks.front().front().numbers("loss");
      if (loss.empty() || loss.size() != other.exact.loss.size() || !shows(other, loss.front())) return false;
    }
    return true;
  }
};

bool input_overwritten(const Inquiry& in) {
  return in.aspect == LossAspect::kInputs && in.trial.observed.status == Observation::Status::kCompleted;
}

bool index_overflow(const Inquiry& in) {
  return in.trial.c.strides == Strides::kFar && in.passes([](LossCase& c) { c.strides = Strides::kPadded; });
}

bool strides_ignored(const Inquiry& in) {
  return in.trial.c.strides != Strides::kDense && in.passes([](LossCase& c) { c.strides = Strides::kDense; });
}

bool non_finite_logits(const Inquiry& in) {
  const LossCase& failed = in.trial.c;
  return (failed.masked > 0 || failed.centre != 0 || failed.spread > 5) &&
         in.passes([](LossCase& c) { c.masked = c.centre = 0, c.spread = 3; });
}

bool ignored_in_mean(const Inquiry& in) {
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

bool shard_as_whole(const Inquiry& in) {
  const auto& ranks = in.trial.observed.ranks;
  if (ranks.size() < 2 || !in.passes([](LossCase& c) { c.shards = 1; })) return false;
  const std::vector<double> first = ranks.front().front().numbers("loss");
  const bool ranks_differ =
      std::ranges::any_of(ranks, [&](const auto& rank) { return rank.front().numbers("loss") != first; });
  return ranks_differ || (in.trial.c.label_smoothing != 0 && in.passes([](LossCase& c) { c.label_smoothing = 0; }));
}

bool loss_low_precision(const Inquiry& in) {
  const Dtype dtype = in.trial.c.dtype;
  const auto is_off_by_a_rounding = [&](const LossTrial& other, double loss) {
    const double size = std::max(other.exact.loss.front(), other.exact.largest_logit);
    return std::abs(loss - other.exact.loss.front()) <= (dtype == Dtype::kBf16 ? 0x1p-6 : 0x1p-9) * size &&
           (judge(other, LossAspect::kLoss, false).fails || other.c != in.trial.c);
  };
  return dtype != Dtype::kFp32 && in.always(is_off_by_a_rounding) &&
         in.passes([](LossCase& c) { c.dtype = Dtype::kFp32; });
}

}  // namespace

reports::Diagnosis diagnose(LossFunction& function, const LossTrial& trial, LossAspect aspect) {
  // A fault that strikes only past 2^31 also goes away without strides, so its turn comes first.
  constexpr std::pair<const char*, bool (*)(const Inquiry&)> kHypotheses[] = {
      {"input-overwritten", input_overwritten}, {"loss-low-precision", loss_low_precision},
      {"index-overflow", index_overflow},       {"strides-ignored", strides_ignored},
      {"non-finite-logits", non_finite_logits}, {"ignored-in-mean", ignored_in_mean},
      {"shard-as-whole", shard_as_whole}};
  for (const auto& [id, holds] : kHypotheses) {
    if (!holds({function, trial, aspect})) continue;
    const Fault& fault = fault_named(id);
    return {.causes = {{fault.id, fault.explanation, fault.fix}}};
  }
  return {};
}

}  // namespace isoloss::conformance
