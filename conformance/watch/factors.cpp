#include "isoloss/conformance/watch/factors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>

#include "isoloss/conformance/diagnosis/fit.h"

namespace isoloss::conformance {
namespace {

using Vector = std::vector<double>;

// Residuals, relative to the gradient. Sums in fp32 stay far below the first, and a few in 16 bits below the second.
constexpr double kExact = 1e-4;
constexpr double kNoisy = 3e-2;
constexpr size_t kMostUnknowns = 512;

// What the ranks' optimizers got, joined. It is NaN for a parameter on which they disagree.
Vector joined_gradient(FittedStep& step) {
  const Update& first = *step.ranks.front();
  Vector joined(first.gradient.entries.size(), NAN);
  size_t begin = 0;
  for (const size_t size : first.sizes) {
    double apart = 0;
    double squares = 0;
    for (const Update* rank : step.ranks) {
      for (size_t i = begin; i < begin + size; ++i) {
        const double given = rank->gradient.entries[i];
        if (std::isnan(given)) continue;
        if (std::isnan(joined[i])) joined[i] = given;
        apart += std::pow(given - joined[i], 2);
        squares += given * given;
      }
    }
    step.unsynchronised.push_back(apart > kNoisy * kNoisy * squares);
    if (step.unsynchronised.back()) std::fill_n(joined.data() + begin, size, NAN);
    begin += size;
  }
  return joined;
}

// With the clipping that the trace has undone.
Vector as_given(const FittedStep& step) {
  FittedStep copy{.ranks = step.ranks};
  Vector gradient = joined_gradient(copy);
  for (const Event& event : step.ranks.front()->events) {
    if (event.name != "clip" || event.after != step.ranks.front()->length) continue;
    for (double& entry : gradient) entry *= event.factor;
  }
  return gradient;
}

double rounded(double value, int digits) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, digits)), exponent - digits);
}

// The sum of the passes, as each rank would have it if it kept so many binary digits.
Vector sum_in_16_bits(const FittedStep& step, const std::vector<Vector>& passes, int digits) {
  Vector total(passes.front().size());
  auto pass = passes.begin();
  for (const Update* rank : step.ranks) {
    Vector sum(total.size());
    for (size_t count = 0; count < rank->passes.size(); ++count, ++pass) {
      for (size_t i = 0; i < sum.size(); ++i) sum[i] = rounded(sum[i] + (*pass)[i], digits);
    }
    std::ranges::transform(total, sum, total.begin(), std::plus());
  }
  return total;
}

// The simplest account comes first: it holds even where passes have the same gradient.
void fit_factors(FittedStep& step, std::vector<Vector> passes, const Vector& last, const Vector& target) {
  const size_t count = passes.size();
  Vector sum(target.size());
  for (const Vector& pass : passes) std::ranges::transform(sum, pass, sum.begin(), std::plus());
  std::vector<LinearFit> fits{least_squares({sum}, target)};
  if (step.ranks.front()->passes.front().is_gradient_16_bit && fits[0].residual > 2e-2) {
    for (const int digits : {8, 11}) {
      const LinearFit fit = least_squares({sum_in_16_bits(step, passes, digits)}, target);
      if (fit.residual < fits[0].residual / 3) step.lost_to_rounding = fits[0].residual;
    }
  }
  if (!last.empty()) passes.push_back(last);
  fits.push_back(fits[0].residual > kExact && !last.empty() ? least_squares({sum, last}, target) : LinearFit{});
  const bool is_open = std::min(fits[0].residual, fits[1].residual) > kExact && count <= kMostUnknowns;
  fits.push_back(is_open ? least_squares(passes, target) : LinearFit{});

  const double least = std::ranges::min(fits, {}, &LinearFit::residual).residual;
  const auto fit =
      std::ranges::find_if(fits, [&](const LinearFit& each) { return each.residual <= std::max(kExact, 3 * least); });
  if (fit == fits.end() || !(fit->residual <= kNoisy) || step.lost_to_rounding > 0) {
    step.problem =
        "the gradient that the optimizer got is no weighted sum of the backward passes' gradients, as when only some "
        "parameters' are summed over ranks";
    return;
  }
  step.is_even = fit != fits.end() - 1;
  step.tolerance = kExact + (4 * fit->residual);
  if (fit->coefficients.size() > (step.is_even ? 1 : count)) step.carried = fit->coefficients.back();
  size_t index = 0;
  for (const Update* rank : step.ranks) {
    Vector& factors = step.factors.emplace_back();
    for (size_t i = 0; i < rank->passes.size(); ++i) factors.push_back(fit->coefficients[step.is_even ? 0 : index++]);
  }
}

std::string why_unfit(const FittedStep& step) {
  for (const Update* rank : step.ranks) {
    if (rank->is_skipped) return "the step was skipped";
    if (rank->sizes != step.ranks.front()->sizes)
      return "the ranks hold different parameters, and are neither stages nor tensor ranks with one loss";
    if (std::ssize(rank->passes) != rank->length) return "the window is too long to follow";
    if (!std::isfinite(rank->norm)) return "the gradient is not finite";
  }
  return "";
}

void fit_step(FittedStep& step, const FittedStep* before) {
  const auto has_first_sizes = [&](const Update* rank) { return rank->sizes == step.ranks.front()->sizes; };
  step.gradient.assign(step.ranks.front()->gradient.entries.size(), NAN);
  if (std::ranges::all_of(step.ranks, has_first_sizes)) step.gradient = joined_gradient(step);
  if (step.problem = why_unfit(step); !step.is_fitted()) return;
  const Vector& joined = step.gradient;
  const auto known = [&](const auto& entries) {
    Vector kept;
    for (size_t i = 0; i < joined.size(); ++i) {
      if (!std::isnan(joined[i])) kept.push_back(entries.empty() || !std::isfinite(entries[i]) ? 0 : entries[i]);
    }
    return kept;
  };
  std::vector<Vector> passes;
  for (const Update* rank : step.ranks) {
    for (const Pass& pass : rank->passes) passes.push_back(known(pass.gradient.entries));
  }
  const Vector target = known(joined);
  if (std::ranges::all_of(target, [](double entry) { return entry == 0; })) {
    step.problem = std::ranges::count(step.unsynchronised, true) > 0
                       ? "each rank's optimizer got another gradient"
                       : "the optimizer's gradient could not be read, or is 0";
    return;
  }
  const bool follows =
      before != nullptr && why_unfit(*before).empty() && before->ranks.front()->sizes == step.ranks.front()->sizes;
  fit_factors(step, passes, follows ? known(as_given(*before)) : Vector(), target);
}

// Clipping by the script's own code shows only in that the gradient's norm stays at a ceiling.
void mark_clipping(std::vector<FittedStep>& steps) {
  std::map<int, double> squares;
  for (const FittedStep& step : steps) {
    if (!step.is_fitted() || step.ranks.front()->weights_before.empty()) continue;
    for (const Update* rank : step.ranks) {
      if (rank->is_sharded || rank == step.ranks.front()) squares[step.step()] += rank->norm * rank->norm;
    }
  }
  double ceiling = 0;
  for (const auto& [step, squared] : squares) ceiling = std::max(ceiling, std::sqrt(squared));
  for (FittedStep& step : steps) {
    const auto is_at_ceiling = [&](const auto& each) {
      return std::sqrt(each.second) > ceiling * (1 - (2 * step.tolerance));
    };
    const auto is_seen = [](const Event& event) { return event.name == "clip" && event.limit > 0 && event.factor < 1; };
    const bool is_round = std::abs((rounded(ceiling * 20, 6) / (ceiling * 20)) - 1) < kExact;
    const bool has_ceiling = std::ranges::count_if(squares, is_at_ceiling) > 1 || is_round;
    // A step that was only glanced at has no norm.
    const auto own = squares.find(step.step());
    step.may_be_clipped = has_ceiling && (own == squares.end() || is_at_ceiling(*own)) &&
                          std::ranges::none_of(step.ranks.front()->events, is_seen);
  }
}

}  // namespace

std::vector<FittedStep> fit_steps(const Job& job) {
  std::vector<FittedStep> steps;
  for (const auto& [key, first] : job.first().updates) {
    FittedStep step;
    for (const RankTrace* rank : job.ranks) {
      if (rank->updates.contains(key)) step.ranks.push_back(&rank->updates.at(key));
    }
    if (step.ranks.size() < job.ranks.size()) continue;
    const auto before = std::ranges::find_if(steps, [&](const FittedStep& each) {
      return each.step() == step.step() - 1 && each.ranks.front()->optimizer == step.ranks.front()->optimizer;
    });
    fit_step(step, before == steps.end() ? nullptr : &*before);
    if (!job.is_whole()) step.problem = "some ranks left no trace here";
    steps.push_back(std::move(step));
  }
  mark_clipping(steps);
  return steps;
}

}  // namespace isoloss::conformance
