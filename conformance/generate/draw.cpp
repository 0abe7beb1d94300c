#include "isoloss/conformance/generate/draw.h"

#include <rapidcheck.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>

namespace isoloss::conformance {
namespace {

// RapidCheck keeps the state of a draw in globals, so there is one draw at a time.
std::mutex draw_mutex;
int most_choices = 1;

}  // namespace

int draw_with(const std::function<void()>& draw, uint64_t seed, std::string_view stream, int index) {
  // FNV-1a, since std::hash differs between standard libraries.
  uint64_t name = 0xcbf29ce484222325;
  for (const char letter : stream) name = (name ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  const rc::Random random(rc::Random::Key{seed, name, static_cast<uint64_t>(index), 0});
  const std::scoped_lock lock(draw_mutex);
  most_choices = 1;
  rc::gen::exec([&] { return draw(), true; })(random, index).value();
  return most_choices;
}

Case generate(const std::function<Case()>& draw, uint64_t seed, std::string_view stream, int index) {
  Case c;
  draw_with([&] { c = draw(); }, seed, stream, index);
  return c;
}

int between(int low, int high) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1)); }

bool one_in(int n) { return between(1, n) == 1; }

int case_index() {
  return *rc::gen::withSize([](int size) { return rc::gen::just(size); });
}

int in_turn(int count) {
  most_choices = std::max(most_choices, count);
  return case_index() % count;
}

int growing(int low, int high) {
  const int size = std::array<int, kSizeCycle>{0, 2, 5, 1, 3, 4}.at(case_index() % kSizeCycle);
  if (size == 0) return low;
  if (size == kSizeCycle - 1) return high;
  // The sizes between share out the range, more finely at the low end, where cases are cheap.
  const auto bound = [&](int index) {
    return low + static_cast<int>(std::lround((high - low) * std::pow(index / (kSizeCycle - 2.0), 2)));
  };
  return between(bound(size - 1), bound(size));
}

}  // namespace isoloss::conformance
