#include "isoloss/kernels/torch/devices.h"

#include <c10/util/Exception.h>

#include <map>

namespace isoloss::ops {
namespace {

std::map<c10::DeviceType, DeviceKernels>& registered() {
  static std::map<c10::DeviceType, DeviceKernels> kernels;
  return kernels;
}

const DeviceKernels* kernels_for(const char* op, c10::Device device) {
  const auto found = registered().find(device.type());
  TORCH_CHECK_VALUE(found != registered().end(), op, ": this build of isoloss has no kernels for the device ", device,
                    device.is_cuda() ? "; build it again where CMake finds the CUDA toolkit" : "");
  return &found->second;
}

}  // namespace

void register_kernels(c10::DeviceType type, const DeviceKernels& kernels) { registered()[type] = kernels; }

bool has_kernels(c10::Device device) { return registered().contains(device.type()); }

OnDevice::OnDevice(const char* op, c10::Device device)
    : kernels_(kernels_for(op, device)), guard_(device), queue_(kernels_->current_queue(device)) {}

}  // namespace isoloss::ops
