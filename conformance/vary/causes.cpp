// Why a split's gradient differs from the reference's.
//
// If only the weights of the micro-batches are wrong, the reference's gradient is a weighted sum of the split's own
// passes. With one sample in each, that fit gives every sample's weight, and the catalogue's weightings are tried on
// it.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "isoloss/conformance/diagnosis/fit.h"
#include "isoloss/conformance/vary/comparison.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {
namespace {

using Vector = std::vector<double>;
using Pairs = std::vector<StepPair>;

// Without the entries that the reference lacks.
Vector known(const StepPair& pair, const auto& entries) {
  Vector kept;
  for (size_t i = 0; i < pair.reference->gradient.size(); ++i) {
    if (!std::isnan(pair.reference->gradient[i]))
      kept.push_back(entries.empty() || std::isnan(entries[i]) ? 0 : entries[i]);
  }
  return kept;
}

std::vector<Vector> passes_of(const StepPair& pair) {
  std::vector<Vector> passes;
  for (const Update* rank : pair.step->ranks) {
    for (const Pass& pass : rank->passes) passes.push_back(known(pair, pass.gradient.entries));
  }
  return passes;
}

enum class Answer : uint8_t { kYes, kNo, kUnknown };

// Whether the reference's gradient is a weighted sum of the passes. If so, `term` gets their weights. A count that a
// mean hides shows only in the weight, so each is taken to be the one that a mean would have.
Answer fit_weights(const StepPair& pair, double tolerance, TermStep& term) {
  if (pair.step->ranks.front()->length < pair.run->split.accum) return Answer::kUnknown;
  const std::vector<Vector> passes = passes_of(pair);
  const Vector right = known(pair, pair.reference->gradient);
  Vector sum(right.size());
  for (const Vector& pass : passes) std::ranges::transform(sum, pass, sum.begin(), std::plus());
  LinearFit fit = least_squares({sum}, right);
  fit.coefficients.resize(passes.size(), fit.coefficients.empty() ? 0 : fit.coefficients.front());
  if (!(fit.residual <= tolerance)) fit = least_squares(passes, right);
  if (!(fit.residual <= tolerance)) return fit.coefficients.empty() ? Answer::kUnknown : Answer::kNo;
  if (!pair.step->is_fitted()) return Answer::kUnknown;
  term = {pair.step, {}, 5 * tolerance};
  for (size_t rank = 0; rank < pair.step->ranks.size(); ++rank) {
    for (size_t i = 0; i < pair.step->factors[rank].size(); ++i) {
      const double count = fit.coefficients[term.shares.size()] / pair.step->factors[rank][i];
      if (count < -tolerance) return Answer::kNo;
      term.shares.push_back(
          {static_cast<int>(rank), &pair.step->ranks[rank]->passes[i], {.mass = 1}, 1, count > tolerance ? count : 0});
    }
  }
  return Answer::kYes;
}

// Share::weight is then a pass's weight over its weight in the reference.
bool predicts(size_t hypothesis, const TermStep& term, std::vector<std::string>& faults) {
  const WeightHypothesis each = hypotheses({term}, is_of_weights, 2, false).at(hypothesis);
  const Vector weights = each.weights(term);
  if (term.length() > 1 || faults.empty()) faults = each.faults;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Share& share = term.shares[i];
    if (share.count > 0 && !(std::abs((weights[i] * term.count() / share.weight()) - 1) <= term.tolerance))
      return false;
  }
  return true;
}

Explanation name_weights(const Steps& terms, const Pairs& wrong) {
  const auto shown = std::ranges::find_if(
      terms, [&](const TermStep& term) { return std::ranges::count(wrong, term.fit, &StepPair::step) > 0; });
  if (shown == terms.end()) return {};
  Vector weights;
  for (const Share& share : shown->shares) weights.push_back(share.weight());
  const Split& split = std::ranges::find(wrong, shown->fit, &StepPair::step)->run->split;
  Explanation explanation{.words = fmt::format("the {} of step {} under {} weigh {} times as much as there",
                                               split.batch == 1 ? "samples" : "micro-batches", shown->fit->step(),
                                               split.text(), numbers_in_words(weights)),
                          .is_measured = true};
  for (size_t i = 1, count = hypotheses({*shown}, is_of_weights, 2, false).size(); i < count; ++i) {
    if (std::ranges::all_of(terms, [&](const TermStep& term) { return predicts(i, term, explanation.faults); })) break;
    explanation.faults.clear();
  }
  if (std::ranges::all_of(wrong, [](const StepPair& pair) { return pair.run->split.world > 1; }))
    std::ranges::replace(explanation.faults, std::string("mean-of-means"), std::string("mean-of-rank-means"));
  return explanation;
}

// A term that is counted m times moves the gradient by m - 1 times its own. Gives how much of the differences the best
// such account leaves over.
double left_by_second_term(const Pairs& pairs) {
  double least = INFINITY;
  for (const auto& [power, counts_ranks] : {std::pair{1, false}, {1, true}, {-1, false}, {-1, true}}) {
    double worst = 0;
    std::map<const FittedStep*, std::pair<double, Vector>> firsts;
    bool is_tested = false;
    for (const StepPair& pair : pairs) {
      const double excess = std::pow(pair.run->split.accum * (counts_ranks ? pair.run->split.world : 1), power) - 1;
      Vector apart = known(pair, pair.step->gradient);
      std::ranges::transform(apart, known(pair, pair.reference->gradient), apart.begin(), std::minus());
      if (excess == 0) continue;
      const auto& [first_excess, first] = firsts.try_emplace(pair.reference, excess, apart).first->second;
      const Products products = products_of({first}, apart);
      const double left = products.distance_to({excess / first_excess}) / std::sqrt(products.observed_squared);
      worst = std::isnan(left) ? INFINITY : std::max(worst, left);
      is_tested |= excess != first_excess;
    }
    if (is_tested) least = std::min(least, worst);
  }
  return least;
}

// Whether some micro-batch's gradient is more than a weighted sum of its samples' own gradients. The reference's
// gradient stands in for a term that depends on no sample.
bool changes_with_neighbours(const Pairs& pairs, double tolerance) {
  bool is_tested = false;
  for (const StepPair& basis : pairs) {
    for (const StepPair& pair : pairs) {
      if (basis.run->split.batch > 1 || pair.run->split.batch == 1 || pair.reference != basis.reference) continue;
      std::vector<Vector> alone = passes_of(basis);
      const Vector right = known(basis, basis.reference->gradient);
      if (!(least_squares(alone, right).residual <= tolerance)) alone.push_back(right);
      for (const Vector& pass : passes_of(pair)) {
        const LinearFit fit = least_squares(alone, pass);
        if (!fit.coefficients.empty() && fit.residual > tolerance) return true;
        is_tested |= !fit.coefficients.empty();
      }
    }
  }
  return !is_tested;
}

Explanation on_its_way(const Pairs& wrong) {
  for (const StepPair& pair : wrong) {
    if (std::ranges::count(pair.step->unsynchronised, true) > 0 && std::isfinite(pair.step->ranks.front()->norm))
      return {{"replicas-diverge"}, "the ranks' optimizers get different gradients", true};
    const ModelParts parts(pair.run->job);
    Evidence evidence{parts, pair.run->job, "", pair.run->steps};
    const reports::Result path = judge_gradient_path(evidence);
    if (path.verdict == reports::Verdict::kFail) return {reports::faults_of(path), path.message, true};
  }
  return {};
}

}  // namespace

Explanation explain_gradients(const Comparison& comparison) {
  const double tolerance = comparison.tolerance;
  Pairs finite;
  Pairs wrong;
  for (const StepPair& pair : comparison.pairs) {
    const Distance distance = distance_of(pair, tolerance);
    if (std::isfinite(distance.whole)) finite.push_back(pair);
    if (!distance.holds) wrong.push_back(pair);
  }
  if (Explanation path = on_its_way(wrong); !path.faults.empty()) return path;

  Steps terms;
  std::set<Answer> answers;
  for (const StepPair& pair : finite) {
    TermStep term{};
    const Answer answer = fit_weights(pair, tolerance, term);
    if (answer == Answer::kYes) terms.push_back(term);
    answers.insert(answer);
  }
  if (Explanation weights = answers.contains(Answer::kNo) ? Explanation{} : name_weights(terms, wrong);
      weights.is_measured) {
    const bool has_empty_mean =
        finite.size() < comparison.pairs.size() && std::ranges::count(weights.faults, "mean-of-means") > 0;
    if (has_empty_mean) weights.faults.emplace_back("empty-batch-nan");
    return weights;
  }
  const double left = left_by_second_term(finite);
  if (left <= std::max(1e-2, tolerance))
    return {{"aux-loss-scale"},
            "one term of the loss changes with the number of micro-batches, and the rest does not",
            true};
  for (const StepPair& pair : wrong) {
    if (const auto module = first_coupled_module(*pair.run, comparison.runs.front(), tolerance))
      return {{"batch-coupled"},
              "the first module whose output for a sample changes with its neighbours is " + *module};
  }
  if (answers.contains(Answer::kNo) && left > 0.1 && changes_with_neighbours(finite, tolerance))
    return {{"batch-coupled"},
            "no module's output was seen to change with a sample's neighbours, so it is the loss that couples them"};
  return {};
}

}  // namespace isoloss::conformance
