#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "simt.h"

namespace isoloss::kernels::cuda {

// What the kernels declare as extern __shared__.
alignas(16) std::array<unsigned char, 256 << 10> dynamic_shared;

}  // namespace isoloss::kernels::cuda

namespace isoloss::simt {
namespace {

namespace context = boost::context;

constexpr unsigned kWarp = 32;

enum class State : uint8_t { kReady, kAtShuffle, kAtBarrier, kDone, kTrapped };

const std::function<void()>* current_kernel = nullptr;
Order thread_order = Order::kAscending;
int most_shared = 0;
std::string printed;

// Fibres are kept from block to block, since making one costs far more than a switch.
struct Thread {
  context::fiber scheduler;
  context::fiber self{std::allocator_arg, context::fixedsize_stack(64 << 10),
                      [this](context::fiber&& caller) -> context::fiber {
                        for (scheduler = std::move(caller);; wait(State::kDone)) (*current_kernel)();
                      }};
  State state = State::kDone;
  int waits_at = 0;  // a barrier's line, or a shuffle's distance
  uint64_t value = 0;

  void wait(State reason, int where = 0) {
    state = reason;
    waits_at = where;
    scheduler = std::move(scheduler).resume();
  }
};

// Never freed: that would unwind each fibre with an exception, which AddressSanitizer cannot follow.
std::array<Thread*, 1024> threads;

Thread& running() { return *threads.at(place.thread.x); }

std::vector<unsigned> in_order(unsigned count) {
  static std::mt19937 random(1);
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (thread_order == Order::kDescending) std::ranges::reverse(indices);
  if (thread_order == Order::kShuffled) std::ranges::shuffle(indices, random);
  return indices;
}

// Until each lane has ended or waits at a barrier.
void run_warp(unsigned first, unsigned size) {
  const std::vector<unsigned> lanes = in_order(size);
  while (true) {
    unsigned shuffling = 0;
    for (const unsigned lane : lanes) {
      place.thread.x = first + lane;
      Thread& thread = running();
      if (thread.state == State::kReady) thread.self = std::move(thread.self).resume();
      if (thread.state == State::kTrapped) throw std::runtime_error("the kernel trapped: " + printed);
      shuffling += thread.state == State::kAtShuffle && thread.waits_at == threads[first + lanes[0]]->waits_at;
    }
    if (shuffling == 0) return;
    if (shuffling != kWarp) throw std::runtime_error("only part of a warp came to a shuffle");
    const auto distance = static_cast<unsigned>(threads[first]->waits_at);
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      if (lane < (lane ^ distance)) std::swap(threads[first + lane]->value, threads[first + (lane ^ distance)]->value);
      threads[first + lane]->state = State::kReady;
    }
  }
}

void run_block(unsigned size) {
  for (unsigned i = 0; i < size; ++i) {
    // A thread that was left in mid-kernel by a trap cannot start again.
    if (threads[i] == nullptr || threads[i]->state != State::kDone) threads[i] = new Thread;
  }
  do {
    for (unsigned i = 0; i < size; ++i) threads[i]->state = State::kReady;
    for (const unsigned warp : in_order((size + kWarp - 1) / kWarp)) {
      run_warp(warp * kWarp, std::min(kWarp, size - warp * kWarp));
    }
    for (unsigned i = 0; i < size; ++i) {
      if (threads[i]->state != threads[0]->state || threads[i]->waits_at != threads[0]->waits_at) {
        throw std::runtime_error("only part of a block came to a barrier");
      }
    }
  } while (threads[0]->state != State::kDone);
}

}  // namespace

Place place;

void configure(Order order, int shared_limit) {
  thread_order = order;
  most_shared = shared_limit;
}

int shared_limit() { return most_shared; }

void launch(unsigned blocks, unsigned block_size, size_t shared_bytes, const std::function<void()>& kernel) {
  static std::mutex one_device;
  const std::scoped_lock lock(one_device);
  auto& shared = kernels::cuda::dynamic_shared;
  __asan_unpoison_memory_region(shared.data(), shared_bytes);
  __asan_poison_memory_region(shared.data() + shared_bytes, shared.size() - shared_bytes);
  current_kernel = &kernel;
  printed.clear();
  place.block_size.x = block_size;
  for (const unsigned block : in_order(blocks)) {
    std::memset(shared.data(), 0xff, shared_bytes);  // NaN, or -1
    place.block.x = block;
    run_block(block_size);
  }
}

void barrier(const char* file, int line) {
  static const char* const skipped = std::getenv("SIMT_SKIP_BARRIER");
  if (skipped != nullptr && (file + (":" + std::to_string(line))).ends_with("/" + std::string(skipped))) return;
  running().wait(State::kAtBarrier, line);
}

uint64_t shuffle_xor(uint64_t value, int distance) {
  Thread& thread = running();
  thread.value = value;
  thread.wait(State::kAtShuffle, distance);
  return thread.value;
}

void print(const char* format, ...) {
  std::array<char, 512> text{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text.data(), text.size(), format, arguments);
  va_end(arguments);
  printed += text.data();
}

void trap() {
  while (true) running().wait(State::kTrapped);
}

}  // namespace isoloss::simt

// Torch and the fibres keep memory until the process ends.
extern "C" const char* __asan_default_options() { return "detect_leaks=0"; }  // NOLINT(readability-identifier-naming)
