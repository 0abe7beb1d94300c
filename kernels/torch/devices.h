#pragma once

#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>

#include "isoloss/kernels/backend.h"

// Which kernels serve the tensors of which device.
namespace isoloss::ops {

struct DeviceKernels {
  kernels::Backend backend;
  kernels::Queue (*current_queue)(c10::Device);
  // The host must not wait for a result, or a step could not be captured in a graph.
  bool asynchronous;
  // Whether the current queue records a graph, whose replays run nothing on the host.
  bool (*is_capturing)() = [] { return false; };
};

// Replaces any earlier ones. No op may be running.
void register_kernels(c10::DeviceType type, const DeviceKernels& kernels);

bool has_kernels(c10::Device device);

// The kernels of a device, which is the current one while this lives, and the stream that Torch has current there.
class OnDevice {
 public:
  OnDevice(const char* op, c10::Device device);

  const kernels::Backend* operator->() const { return &kernels_->backend; }
  const kernels::Queue& queue() const { return queue_; }
  bool asynchronous() const { return kernels_->asynchronous; }
  bool is_capturing() const { return kernels_->is_capturing(); }

 private:
  const DeviceKernels* kernels_;
  c10::DeviceGuard guard_;
  kernels::Queue queue_;
};

}  // namespace isoloss::ops
