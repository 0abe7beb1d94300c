// Puts the CUDA kernels behind CPU tensors.
#include "../kernels/flavours.h"
#include "isoloss/kernels/torch/devices.h"
#include "simt.h"

namespace isoloss::ops {

std::vector<std::string> flavours() { return {"ascending", "descending", "shuffled"}; }

// Each order also stands for another GPU: an H100, an A100, and one with clusters and little shared memory.
void use_flavour(const std::string& name) {
  if (name == "ascending") simt::gpu = {simt::Order::kAscending, 227 << 10, true};
  if (name == "descending") simt::gpu = {simt::Order::kDescending, 163 << 10, false};
  if (name == "shuffled") simt::gpu = {simt::Order::kShuffled, 99 << 10, true};
  register_kernels(c10::kCPU, {kernels::cuda::backend(), [](c10::Device) { return kernels::Queue{}; }, true});
}

bool is_emulated() { return true; }

}  // namespace isoloss::ops
