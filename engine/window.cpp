#include "isoloss/engine/window.h"

#include <c10/util/Exception.h>

#include <cmath>
#include <set>
#include <utility>

namespace isoloss::engine {

Term Term::token_mean(std::string name, double weight, std::vector<int64_t> target_counts) {
  return {std::move(name), weight, Reduction::kTokenMean, std::move(target_counts)};
}

Term Term::batch_mean(std::string name, double weight, int64_t length) {
  TORCH_CHECK_VALUE(length >= 0, "batch_mean: the length must not be negative, but is ", length);
  return {std::move(name), weight, Reduction::kBatchMean, std::vector<int64_t>(length, 1)};
}

Term Term::weighted_mean(std::string name, double weight, std::vector<double> weight_sums) {
  std::vector<int64_t> counts;
  for (const double sum : weight_sums) {
    TORCH_CHECK_VALUE(sum >= 0 && std::isfinite(sum),
                      "weighted_mean: a sum of weights must be finite and not negative, but weight_sums[",
                      counts.size(), "] is ", sum);
    counts.push_back(sum > 0 ? 1 : 0);
  }
  return {std::move(name), weight, Reduction::kWeightedMean, std::move(counts), std::move(weight_sums)};
}

Window Window::weighted_mean(std::vector<double> weight_sums) {
  return Window({Term::weighted_mean(kOnlyTerm, 1, std::move(weight_sums))});
}

Window Window::token_mean(std::vector<int64_t> target_counts) {
  return Window({Term::token_mean(kOnlyTerm, 1, std::move(target_counts))});
}

Window Window::batch_mean(int64_t length) { return Window({Term::batch_mean(kOnlyTerm, 1, length)}); }

Window::Window(std::vector<Term> terms) : terms_(std::move(terms)) {
  TORCH_CHECK_VALUE(!terms_.empty(), "Window: there must be a term, but there is none");
  std::set<std::string> names;
  for (const Term& term : terms_) {
    TORCH_CHECK_VALUE(names.insert(term.name).second, "Window: names must differ, but '", term.name, "' comes twice");
    TORCH_CHECK_VALUE(std::isfinite(term.weight), "Window: the weight of '", term.name, "' must be finite, but is ",
                      term.weight);
    TORCH_CHECK_VALUE(term.counts.size() == length(),
                      "Window: every term must have a count for each micro-batch, but '", terms_.front().name, "' has ",
                      length(), " and '", term.name, "' has ", term.counts.size());
    TORCH_CHECK_VALUE(term.reduction != Reduction::kWeightedMean || term.weight_sums.size() == length(), "Window: '",
                      term.name, "' must have a sum of weights for each micro-batch; make it with Term::weighted_mean");
    for (size_t i = 0; i < length(); ++i) {
      TORCH_CHECK_VALUE(term.counts[i] >= 0, "Window: a count of '", term.name,
                        "' must not be negative, but target_counts[", i, "] is ", term.counts[i]);
    }
  }
}

}  // namespace isoloss::engine
