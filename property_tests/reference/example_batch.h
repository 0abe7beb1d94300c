#pragma once

#include <ATen/ATen.h>

#include "isoloss/reference/step.h"

namespace isoloss::reference {

inline Model example_model(bool tied) {
  return {.vocab_size = 11, .hidden_size = 8, .intermediate_size = 12, .layers = 2, .heads = 2, .tied = tied};
}

// A full row, one with a prompt and right padding, and one with left padding: 4 + 2 + 2 targets.
inline Batch example_batch() {
  const auto rows = [](const std::vector<int64_t>& values) { return at::tensor(values).view({3, 5}); };
  const at::Tensor input_ids = rows({3, 1, 4, 1, 5, /**/ 9, 2, 6, 5, 0, /**/ 0, 0, 8, 10, 7});
  return {{"input_ids", input_ids},
          {"labels", rows({3, 1, 4, 1, 5, /**/ -100, -100, 6, 5, -100, /**/ -100, -100, -100, 10, 7})},
          {"attention_mask", input_ids != 0}};
}

inline at::Tensor example_shares() { return at::full({3}, 1.0 / 8, at::kDouble); }

}  // namespace isoloss::reference
