// Puts the CUDA kernels behind CPU tensors.
#include "../kernels/flavours.h"
#include "isoloss/kernels/torch/devices.h"
#include "simt.h"

namespace isoloss::ops {

std::vector<std::string> flavours() { return {"ascending", "descending", "shuffled"}; }

// Each order also has the shared memory of another GPU: an H100, an A100 and an L4.
void use_flavour(const std::string& name) {
  if (name == "ascending") simt::configure(simt::Order::kAscending, 227 << 10);
  if (name == "descending") simt::configure(simt::Order::kDescending, 163 << 10);
  if (name == "shuffled") simt::configure(simt::Order::kShuffled, 99 << 10);
  register_kernels(c10::kCPU, {kernels::cuda::backend(), [](c10::Device) { return kernels::Queue{}; }, true});
}

bool is_emulated() { return true; }

}  // namespace isoloss::ops
