#include "isoloss/conformance/draw.h"

#include <rapidcheck.h>

#include <array>
#include <cmath>
#include <mutex>

namespace isoloss::conformance {

void draw_with(const std::function<void()>& draw, uint64_t seed, std::string_view stream, int index) {
  // FNV-1a, since std::hash differs between standard libraries.
  uint64_t name = 0xcbf29ce484222325;
  for (const char letter : stream) name = (name ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  const rc::Random random(rc::Random::Key{seed, name, static_cast<uint64_t>(index), 0});
  static std::mutex mutex;  // RapidCheck keeps the state of a draw in globals.
  const std::scoped_lock lock(mutex);
  rc::gen::exec([&] { return draw(), true; })(random, index).value();
}

Case generate(const std::function<Case()>& draw, uint64_t seed, std::string_view stream, int index) {
  Case c;
  draw_with([&] { c = draw(); }, seed, stream, index);
  return c;
}

int between(int low, int high) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1)); }

bool one_in(int n) { return between(1, n) == 1; }

int in_turn(int count) {
  return *rc::gen::withSize([](int size) { return rc::gen::just(size); }) % count;
}

int growing(int low, int high) {
  const int size = std::array<int, kSizeCycle>{0, 2, 5, 1, 3, 4}.at(in_turn(kSizeCycle));
  if (size == 0) return low;
  if (size == kSizeCycle - 1) return high;
  // The sizes between share out the range, more finely at the low end, where cases are cheap.
  const auto bound = [&](int index) {
    return low + static_cast<int>(std::lround((high - low) * std::pow(index / (kSizeCycle - 2.0), 2)));
  };
  return between(bound(size - 1), bound(size));
}

}  // namespace isoloss::conformance
