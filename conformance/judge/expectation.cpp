#include "isoloss/conformance/judge/expectation.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "isoloss/conformance/trace/weights.h"

namespace isoloss::conformance {
namespace {

// A relative tolerance is kMargin times the error that the reference itself makes in the subject's dtype, and at least
// the floor. Past the ceiling a real fault could hide in it, so the step is not judged. docs/suites.md has the
// reasons for these values.
struct Band {
  double floor;
  double ceiling;
};
constexpr double kMargin = 10;
constexpr Band kLossBand{1e-5, 1e-4};
// By Dtype.
constexpr std::array<Band, 3> kGradientBands{{{5e-5, 4e-4}, {3e-2, 8e-2}, {4e-3, 1e-2}}};
constexpr std::array kWeightRounding{0x1p-23, 0x1p-8, 0x1p-11};

std::optional<double> tolerance(const Band& band, double noise, double size) {
  if (!(kMargin * noise <= band.ceiling * size)) return std::nullopt;
  return std::max(band.floor * size, kMargin * noise);
}

}  // namespace

Expectation::Expectation(const Case& c, const Declaration& declaration, Oracle& oracle)
    : c_(c), declaration_(declaration), oracle_(oracle), lr_(c.lr), scale_(c.scaler ? c.scaler->initial : 1) {}

void Expectation::update_scale(bool overflowed) {
  if (!c_.scaler || !c_.scaler->is_dynamic()) return;
  clean_steps_ = overflowed ? 0 : clean_steps_ + 1;
  if (overflowed) scale_ /= 2;
  if (clean_steps_ == c_.scaler->growth_interval) {
    scale_ *= 2;
    clean_steps_ = 0;
  }
}

std::optional<Expected> Expectation::next(const Step& step, const Weights& before) {
  const PerMicroBatch shares = right_shares(c_, step);
  const Evaluation exact = oracle_.evaluate(c_, before, step, shares, Arithmetic::kExact);
  const Evaluation rounded = oracle_.evaluate(c_, before, step, shares, Arithmetic::kSubject);
  const double size = norm(exact.gradient);
  const auto loss = tolerance(kLossBand, std::abs(rounded.loss - exact.loss), std::max(1.0, std::abs(exact.loss)));
  const auto gradient =
      tolerance(kGradientBands.at(static_cast<size_t>(c_.dtype)), distance(rounded.gradient, exact.gradient), size);
  if (!loss || !gradient) return std::nullopt;

  Expected want{
      .before = before, .exact = exact, .loss_tolerance = *loss + (declaration_.loss_resolution / 2), .lr = lr_};
  want.gradient_tolerance = size > 0 ? *gradient / size : 0;
  update_scale(overflows(c_, step));
  want.scale = scale_;
  if (c_.evaluate || overflows(c_, step)) {
    want.update = scaled(exact.gradient, 0);
  } else {
    const double clip = want.clip = std::min(1.0, c_.max_grad_norm.value_or(INFINITY) / size);
    velocity_ =
        velocity_.empty() ? scaled(exact.gradient, clip) : plus(scaled(velocity_, c_.momentum), exact.gradient, clip);
    velocity_tolerance_ = (c_.momentum * velocity_tolerance_) + (clip * *gradient);
    want.update = scaled(velocity_, -lr_);
    want.update_tolerance = lr_ * velocity_tolerance_;
    lr_ *= c_.lr_decay;
  }
  want.update_tolerance += rounding_of(c_, plus(before, want.update));
  return want;
}

std::optional<Expected> expect_like(const Case& c, const Declaration& declaration, size_t step, const Weights& before,
                                    const StepTrace& right, const StepTrace& again) {
  Expected want{.exact = {.loss = right.loss.value_or(NAN)},
                .update = plus(right.weights, before, -1),
                .own_rates = right.numbers("lr")};
  // Both runs round, and their weights part further with each step.
  const auto growth = static_cast<double>(2 * (step + 1));
  const double size = norm(want.update);
  const double rounding = rounding_of(c, right.weights);
  const double apart = distance(right.weights, again.weights);
  const auto update =
      tolerance(kGradientBands.at(static_cast<size_t>(c.dtype)), apart <= growth * rounding ? 0 : apart / growth, size);
  const double loss_size = std::max(1.0, std::abs(want.exact.loss));
  const double loss_noise = std::abs(again.loss.value_or(NAN) - want.exact.loss);
  const double coarseness =
      declaration.loss_resolution + (c.dtype == Dtype::kFp32 ? 0 : unit_rounding(c.dtype) * loss_size);
  const auto loss = tolerance(kLossBand, loss_noise <= coarseness ? 0 : loss_noise / growth, loss_size);
  if (!update || !loss) return std::nullopt;
  want.loss_tolerance = (growth * *loss) + coarseness;
  want.update_tolerance = growth * (*update + rounding);
  want.gradient_tolerance = size > 0 ? want.update_tolerance / size : 0;
  want.scale = right.numbers("scale").empty() ? 1 : right.numbers("scale").front();
  // As if each micro-batch had the step's means.
  for (size_t term = 0; term < terms_of(c.objective).size(); ++term) {
    const std::vector<double> mean = right.numbers("term/" + terms_of(c.objective)[term].name);
    std::vector<double>& sums = want.exact.loss_sums.emplace_back();
    for (const MicroBatch* batch : micro_batches(c.steps[step]))
      sums.push_back((mean.empty() ? want.exact.loss : mean.front()) * count_of(c, term, *batch));
  }
  return want;
}

double unit_rounding(Dtype dtype) { return kWeightRounding.at(static_cast<size_t>(dtype)); }

double rounding_of(const Case& c, const Weights& weights) {
  return unit_rounding(c.master_weights ? Dtype::kFp32 : c.dtype) * norm(weights);
}

}  // namespace isoloss::conformance
