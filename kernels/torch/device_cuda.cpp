#include <c10/cuda/CUDAStream.h>

#include "isoloss/kernels/torch/devices.h"

namespace isoloss::ops {
namespace {

kernels::Queue current_stream(c10::Device device) {
  return {.stream = c10::cuda::getCurrentCUDAStream(device.index()).stream()};
}

const bool kRegistered = (register_kernels(c10::kCUDA, {kernels::cuda::backend(), current_stream, true}), true);

}  // namespace
}  // namespace isoloss::ops
