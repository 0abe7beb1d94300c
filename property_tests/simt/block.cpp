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
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/cuda_runtime.h"
#include "simt.h"

namespace isoloss::kernels::cuda {

// What the kernels declare as extern __shared__: that of the running block.
uint4 (*running_shared)[] = nullptr;

}  // namespace isoloss::kernels::cuda

namespace isoloss::simt {
namespace {

namespace context = boost::context;

constexpr unsigned kWarp = 32;

enum class State : uint8_t { kReady, kAtShuffle, kAtBarrier, kAtClusterWait, kDone, kTrapped };

const std::function<void()>* current_kernel = nullptr;
std::string printed;

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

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
  int arrivals = 0;  // at the cluster's barrier
  std::vector<Copy> copies;

  void wait(State reason, int where = 0) {
    state = reason;
    waits_at = where;
    scheduler = std::move(scheduler).resume();
  }
};

// Never freed: that would unwind each fibre with an exception, which AddressSanitizer cannot follow.
std::array<std::array<Thread*, 1024>, 8> fibres;

struct Block {
  std::span<Thread*> threads;
  std::vector<uint4> shared;  // empty unless it is running
  State state = State::kReady;
};

std::vector<Block> cluster;
std::span<Thread*> threads;  // of the running block

Thread& running() { return *threads[place.thread.x]; }

bool is_skipped(const char* file, int line) {
  static const char* const skipped = std::getenv("SIMT_SKIP_BARRIER");
  return skipped != nullptr && (file + (":" + std::to_string(line))).ends_with("/" + std::string(skipped));
}

std::vector<unsigned> in_order(unsigned count) {
  static std::mt19937 random(1);
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (gpu.order == Order::kDescending) std::ranges::reverse(indices);
  if (gpu.order == Order::kShuffled) std::ranges::shuffle(indices, random);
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

void start(Block& block, size_t shared_bytes) {
  block.shared.assign((shared_bytes + sizeof(uint4) - 1) / sizeof(uint4), {~0U, ~0U, ~0U, ~0U});  // NaN, or -1
  for (Thread*& thread : block.threads) {
    // A thread that was left in mid-kernel by a trap cannot start again.
    if (thread == nullptr || thread->state != State::kDone) thread = new Thread;
    thread->arrivals = 0;
    thread->copies.clear();
  }
}

// Until it has ended, or waits for the cluster.
void run_block(Block& block) {
  threads = block.threads;
  kernels::cuda::running_shared = reinterpret_cast<uint4(*)[]>(block.shared.data());
  const auto size = static_cast<unsigned>(threads.size());
  do {
    for (Thread* thread : threads) thread->state = State::kReady;
    for (const unsigned warp : in_order((size + kWarp - 1) / kWarp)) {
      run_warp(warp * kWarp, std::min(kWarp, size - warp * kWarp));
    }
    for (const Thread* thread : threads) {
      if (thread->state != threads[0]->state || thread->waits_at != threads[0]->waits_at) {
        throw std::runtime_error("only part of a block came to a barrier");
      }
    }
    block.state = threads[0]->state;
  } while (block.state == State::kAtBarrier);
  if (block.state == State::kDone) block.shared = std::vector<uint4>();
}

bool may_go_on(const Block& block) {
  const auto has_arrived = [&](const Block& other) {
    return other.state != State::kReady && other.threads[0]->arrivals >= block.threads[0]->arrivals;
  };
  return block.state == State::kReady ||
         (block.state == State::kAtClusterWait && std::ranges::all_of(cluster, has_arrived));
}

void run_cluster(unsigned first_block, unsigned blocks, unsigned block_size, size_t shared_bytes) {
  cluster.clear();
  for (unsigned i = 0; i < blocks; ++i) cluster.push_back({std::span(fibres.at(i)).first(block_size)});
  const std::vector<unsigned> order = in_order(blocks);
  while (true) {
    const auto next = std::ranges::find_if(order, [](unsigned index) { return may_go_on(cluster[index]); });
    if (next == order.end()) break;
    if (cluster[*next].state == State::kReady) start(cluster[*next], shared_bytes);
    place.block.x = first_block + *next;
    run_block(cluster[*next]);
  }
  if (std::ranges::count(cluster, State::kDone, &Block::state) != blocks) {
    throw std::runtime_error("only part of a cluster came to a barrier");
  }
}

}  // namespace

Place place;
Gpu gpu{Order::kAscending, 48 << 10, false};

void launch(unsigned blocks, unsigned cluster_size, unsigned block_size, size_t shared_bytes,
            const std::function<void()>& kernel) {
  static std::mutex one_device;
  const std::scoped_lock lock(one_device);
  current_kernel = &kernel;
  printed.clear();
  place.block_size.x = block_size;
  for (const unsigned index : in_order(blocks / cluster_size)) {
    run_cluster(index * cluster_size, cluster_size, block_size, shared_bytes);
  }
}

void barrier(const char* file, int line) {
  if (!is_skipped(file, line)) running().wait(State::kAtBarrier, line);
}

void cluster_arrive() { ++running().arrivals; }

void cluster_wait(const char* file, int line) {
  if (!is_skipped(file, line)) running().wait(State::kAtClusterWait, line);
}

void* in_block(void* shared, unsigned block) {
  if (block >= cluster.size() || cluster[block].shared.empty()) {
    print("block %u of the cluster is not running", block);
    trap();
  }
  const ptrdiff_t offset = static_cast<char*>(shared) - reinterpret_cast<char*>(kernels::cuda::running_shared);
  return reinterpret_cast<char*>(cluster[block].shared.data()) + offset;
}

void copy_later(void* to, const void* from, size_t bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes != 0) {
    print("an asynchronous copy is misaligned");
    trap();
  }
  running().copies.push_back({to, from, bytes});
}

void await_copies(const char* file, int line) {
  if (is_skipped(file, line)) return;
  for (const Copy& copy : running().copies) std::memcpy(copy.to, copy.from, copy.bytes);
  running().copies.clear();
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
