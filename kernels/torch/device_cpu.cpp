#include "isoloss/kernels/torch/devices.h"
#include "isoloss/kernels/torch/threads.h"

namespace isoloss::ops {
namespace {

kernels::Queue torch_threads(c10::Device) { return {.parallel = parallel_rows}; }

const bool kRegistered = (register_kernels(c10::kCPU, {kernels::cpu::backend(), torch_threads, false}), true);

}  // namespace
}  // namespace isoloss::ops
