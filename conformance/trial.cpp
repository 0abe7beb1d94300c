#include "isoloss/conformance/trial.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "isoloss/conformance/weights.h"

namespace isoloss::conformance {
namespace {

// A relative tolerance is kMargin times the error that the reference itself makes in the subject's dtype, and at least
// the floor. Past the ceiling a real fault could hide in it, so the step is not judged. docs/tolerances.md has the
// reasons for these values.
struct Band {
  double floor;
  double ceiling;
};
constexpr Band kLossBand{1e-5, 1e-4};
constexpr Band kGradientBand{5e-5, 4e-4};
constexpr double kMargin = 10;

std::optional<double> tolerance(const Band& band, double noise, double size) {
  if (!(kMargin * noise <= band.ceiling * size)) return std::nullopt;
  return std::max(band.floor * size, kMargin * noise);
}

std::optional<Expected> expect(const Declaration& declaration, Oracle& oracle, const Case& c, const Step& step,
                               const Weights& before) {
  const std::vector<double> shares = right_shares(step, c.reduction);
  const Evaluation exact = oracle.evaluate(c, before, step, shares, Arithmetic::kExact);
  const Evaluation rounded = oracle.evaluate(c, before, step, shares, Arithmetic::kSubject);
  const auto loss = tolerance(kLossBand, std::abs(rounded.loss - exact.loss), std::max(1.0, std::abs(exact.loss)));
  const auto gradient = tolerance(kGradientBand, distance(rounded.gradient, exact.gradient), norm(exact.gradient));
  if (!loss || !gradient) return std::nullopt;

  const Weights update = scaled(exact.gradient, -c.lr);
  return Expected{.before = before,
                  .loss = exact.loss,
                  .loss_tolerance = *loss + (declaration.loss_resolution / 2),
                  .update = update,
                  .update_tolerance = (c.lr * *gradient) + rounding_of(plus(before, update))};
}

// The one set of weights that the ranks hold after a step, if there is one.
std::optional<Weights> weights_after(const Observation& observed, size_t step) {
  Weights merged;
  for (const std::vector<StepObservation>& rank : observed.ranks) {
    if (step >= rank.size()) return std::nullopt;
    const Weights& held = rank[step].weights;
    merged.insert(held.begin(), held.end());
    if (!(distance(held, merged) <= rounding_of(held))) return std::nullopt;
  }
  return merged;
}

// Why the reported weights cannot be those of the case model, if so.
std::optional<std::string> misfit(const Observation& observed, const Weights& initial) {
  for (size_t rank = 0; rank < observed.ranks.size(); ++rank) {
    for (const StepObservation& step : observed.ranks[rank]) {
      for (const auto& [name, values] : step.weights) {
        if (!initial.contains(name) || initial.at(name).size() != values.size()) {
          return fmt::format("rank {} reported {} values for '{}', which is no parameter of that size", rank,
                             values.size(), name);
        }
      }
      for (const auto& [name, values] : initial) {
        if (!step.weights.contains(name)) return fmt::format("rank {} reported a model without '{}'", rank, name);
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<double> right_shares(const Step& step, Reduction reduction) {
  const std::vector<const MicroBatch*> batches = micro_batches(step);
  const int total = targets(step);
  std::vector<double> shares;
  for (const MicroBatch* batch : batches) {
    const auto divisor = reduction == Reduction::kTokenMean ? total : targets(*batch) * std::ssize(batches);
    shares.push_back(divisor == 0 ? 0 : 1 / static_cast<double>(divisor));
  }
  return shares;
}

double rounding_of(const Weights& weights) { return std::numeric_limits<float>::epsilon() * norm(weights); }

Trial run_trial(Subject& subject, Oracle& oracle, const Case& c, const RunOptions& options) {
  Trial trial{.c = c, .initial = oracle.initial_weights(c)};
  trial.observed = subject.run(c, trial.initial, options);
  if (trial.observed.status != Observation::Status::kCompleted) return trial;
  if (const auto reason = misfit(trial.observed, trial.initial)) {
    trial.observed = {.status = Observation::Status::kError, .message = *reason};
    return trial;
  }

  std::optional<Weights> before = trial.initial;
  for (size_t step = 0; step < c.steps.size() && before; ++step) {
    std::optional<Expected> expected = expect(subject.declaration(), oracle, c, c.steps[step], *before);
    if (!expected) break;
    trial.expected.push_back(std::move(*expected));
    before = weights_after(trial.observed, step);
  }
  return trial;
}

}  // namespace isoloss::conformance
