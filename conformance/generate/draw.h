#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string_view>

#include "isoloss/conformance/case/case.h"

namespace isoloss::conformance {

// Runs `draw` as a RapidCheck generator. The result depends on nothing but the seed, the stream's name and the index.
// Every kSizeCycle indices have each size once, and the first three already have the smallest and the largest.
Case generate(const std::function<Case()>& draw, uint64_t seed, std::string_view stream, int index);
// The same for a draw that leaves its result elsewhere. Gives the number of indices that it takes to try every choice
// that the draw made in turn.
int draw_with(const std::function<void()>& draw, uint64_t seed, std::string_view stream, int index);
inline constexpr int kSizeCycle = 6;

// Random choices, for use inside `draw`. Ranges include both ends.
int between(int low, int high);
bool one_in(int n);
// Grows with the size: `low` in the smallest case of a cycle and `high` in the largest.
int growing(int low, int high);
// The index of the case that is being drawn. A scenario's first case, at 0, holds every edge that the scenario is there
// for, so that no verdict depends on the seed.
int case_index();
inline bool is_first_case() { return case_index() == 0; }
// Below `count`, and the next one for each index, so that even a few cases try every choice.
int in_turn(int count);

template <typename T>
T in_turn(const std::vector<T>& choices) {
  return choices.at(in_turn(static_cast<int>(choices.size())));
}

template <typename T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
}

}  // namespace isoloss::conformance
