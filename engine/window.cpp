#include "isoloss/engine/window.h"

#include <c10/util/Exception.h>

#include <utility>

namespace isoloss::engine {

Window::Window(Reduction reduction, std::vector<int64_t> counts) : reduction_(reduction), counts_(std::move(counts)) {}

Window Window::token_mean(std::vector<int64_t> target_counts) {
  for (size_t i = 0; i < target_counts.size(); ++i) {
    TORCH_CHECK_VALUE(target_counts[i] >= 0, "token_mean: a count must not be negative, but target_counts[", i, "] is ",
                      target_counts[i]);
  }
  return {Reduction::kTokenMean, std::move(target_counts)};
}

Window Window::batch_mean(int64_t length) {
  TORCH_CHECK_VALUE(length >= 0, "batch_mean: the length must not be negative, but is ", length);
  return {Reduction::kBatchMean, std::vector<int64_t>(length, 1)};
}

}  // namespace isoloss::engine
