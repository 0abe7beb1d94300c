#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "isoloss/kernels/row_shape.h"
#include "isoloss/kernels/torch/devices.h"

namespace isoloss::ops {
namespace {

kernels::Queue current_stream(c10::Device device) {
  return {.stream = c10::cuda::getCurrentCUDAStream(device.index()).stream()};
}

bool is_capturing() { return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None; }

const bool kRegistered =
    (register_kernels(c10::kCUDA, {kernels::cuda::backend(), current_stream, true, is_capturing}), true);

}  // namespace

// So that scripts/gpu-check can try every launch shape.
TORCH_LIBRARY_FRAGMENT(isoloss, library) {
  library.def("force_row_shape(int threads, int slices, int kept_bytes) -> ()", [](int64_t threads, int64_t slices,
                                                                                   int64_t kept_bytes) {
    kernels::cuda::force_row_shape({static_cast<int>(threads), static_cast<int>(slices), static_cast<int>(kept_bytes)});
  });
}

}  // namespace isoloss::ops
