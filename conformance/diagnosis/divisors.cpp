#include "isoloss/conformance/diagnosis/hypotheses.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "isoloss/conformance/trace/weights.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

constexpr size_t kMostUnknowns = 16;

struct Fit {
  std::vector<double> shares;
  double residual = 0;  // relative
  bool fits = false;
};

std::optional<Fit> fit(const Products& products, double tolerance) {
  std::optional<std::vector<double>> shares = products.best_weights();
  if (!shares || !std::isfinite(products.observed_squared)) return std::nullopt;
  std::vector<double> known = *shares;
  for (size_t i = 0; i < known.size(); ++i) {
    if (std::isnan(known[i])) {
      known[i] = 0;
    } else if (std::abs(known[i]) * std::sqrt(products.gram[i][i]) <= tolerance) {
      (*shares)[i] = 0;
    }
  }
  const double distance = products.distance_to(known);
  return Fit{*shares, distance == 0 ? 0 : distance / std::sqrt(products.observed_squared), distance <= tolerance};
}

std::optional<Fit> fit_update(const FailedTrial& failed, size_t step) {
  if (overflows(failed.c(), failed.c().steps[step]) || (step > 0 && failed.c().momentum != 0)) return std::nullopt;
  const Products& products = failed.trials.parts(failed.trial, step).products;
  return fit(products, update_tolerance(failed.trial, step, std::sqrt(products.observed_squared)));
}

// One loss cannot tell the micro-batches apart, so the same split is run with other tokens until the losses do.
std::optional<Fit> fit_loss(const FailedTrial& failed, size_t step, size_t unknowns) {
  std::vector<Weights> sums(unknowns);
  Weights losses;
  double tolerance = 0;
  for (size_t run = 0; run < unknowns + 3; ++run) {
    const Trial& trial = run == 0 ? failed.trial : failed.run(with_other_tokens(failed.c(), static_cast<int>(run)));
    if (trial.expected.size() <= step || trial.observed.ranks[0].size() <= step) continue;
    const Expected& want = trial.expected[step];
    const double loss = trial.observed.ranks[0][step].loss.value_or(NAN);
    if (!std::isfinite(loss)) return std::nullopt;
    losses[""].push_back(loss);
    for (size_t i = 0; i < unknowns; ++i) sums[i][""].push_back(flattened(want.exact.loss_sums)[i]);
    tolerance = std::hypot(tolerance, want.loss_tolerance * std::max(1.0, std::abs(loss / want.exact.loss)));
  }
  if (losses[""].size() <= unknowns) return std::nullopt;
  return fit(products_of(sums, losses), tolerance);
}

std::string describe_all(const std::vector<double>& divisors, const Case& c) {
  std::vector<std::string> words;
  for (const double divisor : divisors) {
    words.push_back(std::isnan(divisor)   ? "(empty)"
                    : std::isinf(divisor) ? "(left out)"
                                          : fmt::format("{:.4g}", divisor));
  }
  if (std::ranges::count(words, words.front()) == std::ssize(words)) return words.front();
  const size_t parts = c.replicas() * terms_of(c.objective).size();
  const auto length = static_cast<ptrdiff_t>(words.size() / parts);
  std::vector<std::string> windows;
  for (auto begin = words.begin(); begin != words.end(); begin += length)
    windows.push_back(reports::listed({begin, begin + length}));
  return fmt::format("{}", fmt::join(windows, " | "));
}

}  // namespace

std::optional<reports::Divisors> measure_divisors(const FailedTrial& failed) {
  const Aspect aspect = failed.judgement.aspect;
  const auto step = static_cast<size_t>(failed.judgement.step);
  if ((aspect != Aspect::kLoss && aspect != Aspect::kUpdate) || failed.c().evaluate) return std::nullopt;
  // An objective of the subject's own may count otherwise when the tokens change.
  if (aspect == Aspect::kLoss && failed.trials.runner().own_reference() != nullptr) return std::nullopt;
  std::vector<double> right = flattened(right_shares(failed.c(), failed.c().steps[step]));
  if (right.size() > kMostUnknowns) return std::nullopt;
  const std::optional<Fit> found =
      aspect == Aspect::kLoss ? fit_loss(failed, step, right.size()) : fit_update(failed, step);
  if (!found) return std::nullopt;

  // Clipping is part of the right weighting.
  const double size = norm(failed.trial.expected[step].exact.gradient);
  const double clip = aspect == Aspect::kUpdate ? std::min(1.0, failed.c().max_grad_norm.value_or(INFINITY) / size) : 1;
  reports::Divisors divisors{
      .of = aspect == Aspect::kLoss ? "loss" : "update", .residual = found->residual, .fits = found->fits};
  for (size_t i = 0; i < right.size(); ++i) {
    divisors.observed.push_back(1 / found->shares[i]);
    divisors.expected.push_back(1 / (clip * right[i]));
  }
  return divisors;
}

std::string describe(const reports::Divisors& divisors, const Case& c) {
  if (!divisors.fits) {
    return fmt::format("No weighting of the micro-batches gives this {}: the best is off by {}.", divisors.of,
                       reports::percent(divisors.residual, 2));
  }
  return fmt::format("The {} divides by {}, where {} is right.", divisors.of, describe_all(divisors.observed, c),
                     describe_all(divisors.expected, c));
}

}  // namespace isoloss::conformance
