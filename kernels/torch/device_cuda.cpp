#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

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
}  // namespace isoloss::ops
