#pragma once

#include <algorithm>
#include <cstdint>

// How the CUDA cross-entropy spreads a row over blocks. This is host code, and needs no CUDA.
namespace isoloss::kernels::cuda {

inline constexpr int kMaxSlices = 8;  // the largest cluster that every GPU with clusters can launch

struct RowShape {
  int threads = 0;     // of a block: a power of 2 from 32 to 1024
  int slices = 1;      // the blocks of the row's cluster: 1, 2, 4 or 8
  int kept_bytes = 0;  // the most that a block keeps of its slice in shared memory
};

// What a GPU offers the one-pass kernel, in bytes beyond the reductions' scratch.
struct RowRoom {
  bool has_clusters;
  int alone;         // for a block that has its multiprocessor to itself
  int one_of_three;  // for each of three blocks that share it
};

// About eight 16-byte vectors for each thread.
inline int threads_for_bytes(int64_t bytes, int most) {
  int threads = 32;
  while (threads < most && int64_t{8} * 16 * threads < bytes) threads *= 2;
  return threads;
}

inline RowShape one_pass_shape(int64_t row_bytes, const RowRoom& room) {
  if (!room.has_clusters) {
    // A block that needs over half the shared memory is alone, and must keep the memory system busy by itself.
    return {threads_for_bytes(row_bytes, 2 * row_bytes > room.alone ? 1024 : 512), 1, room.alone};
  }
  // With three blocks on a multiprocessor, one can load while another reduces and the third stores.
  const int64_t longest = std::min(64 << 10, room.one_of_three);
  int slices = 1;
  while (slices < kMaxSlices && row_bytes > slices * longest) slices *= 2;
  return {threads_for_bytes(row_bytes / slices, 256), slices, room.one_of_three};
}

// Makes the one-pass kernel take this shape from now on, as far as the GPU allows, or its own again if `threads` is 0.
// It serves tuning and tests. Throws std::invalid_argument for a shape that the kernel does not have.
void force_row_shape(RowShape shape);

}  // namespace isoloss::kernels::cuda
