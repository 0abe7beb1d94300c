#pragma once

#include <cstdint>
#include <functional>

namespace isoloss::kernels {

// Where a kernel runs. A CPU kernel has finished when it returns; a CUDA kernel has been put on the stream.
struct Queue {
  using Body = std::function<void(int64_t begin, int64_t end)>;

  // A cudaStream_t of the current device.
  void* stream = nullptr;
  // Covers [0, count) with calls of `body`, in any threads. An item touches `item_size` elements.
  void (*parallel)(int64_t count, int64_t item_size, const Body& body) = [](int64_t count, int64_t, const Body& body) {
    body(0, count);
  };
};

}  // namespace isoloss::kernels
