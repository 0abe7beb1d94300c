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
    for (size_t i = 0; i < length(); ++i) {
      TORCH_CHECK_VALUE(term.counts[i] >= 0, "Window: a count of '", term.name,
                        "' must not be negative, but target_counts[", i, "] is ", term.counts[i]);
    }
  }
}

}  // namespace isoloss::engine
