#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

// Runs a CUDA launch on the host: one cluster at a time, with a fibre for each of its threads. A thread runs until it
// must wait, and a warp or a block as far as it can before another starts, so a missing barrier shows as a stale or
// garbage value.
namespace isoloss::simt {

enum class Order : uint8_t { kAscending, kDescending, kShuffled };

struct Gpu {
  Order order;       // of blocks, warps and lanes
  int shared_limit;  // that a block may ask for
  bool has_clusters;
};
extern Gpu gpu;

struct Index {
  unsigned x = 0, y = 0, z = 0;
};

struct Place {
  Index thread, block, block_size;
};
extern Place place;  // of the running thread

// Throws std::runtime_error, with what the kernel printed, if it traps or its threads wait for each other in vain.
void launch(unsigned blocks, unsigned cluster_size, unsigned block_size, size_t shared_bytes,
            const std::function<void()>& kernel);

// These three do not wait where the variable SIMT_SKIP_BARRIER is FILE:LINE. That is how the tests plant a missing
// barrier.
void barrier(const char* file, int line);
void cluster_wait(const char* file, int line);
void await_copies(const char* file, int line);

void cluster_arrive();
// The same place in another block's shared memory. It traps unless that block is running.
void* in_block(void* shared, unsigned block);
// The bytes arrive no sooner than the thread waits for them.
void copy_later(void* to, const void* from, size_t bytes);
uint64_t shuffle_xor(uint64_t value, int distance);
[[gnu::format(printf, 1, 2)]] void print(const char* format, ...);
[[noreturn]] void trap();

uint16_t to_bfloat16(float value);
uint16_t to_float16(float value);
float from_float16(uint16_t bits);

}  // namespace isoloss::simt
