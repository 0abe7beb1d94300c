#pragma once

#include <ATen/core/Tensor.h>

// Ops on whole lists of tensors, in place and outside autograd. Dense fp32, bf16 and fp16 tensors go through fused
// kernels, whose results do not depend on the thread count; other dtypes and strides go through ATen.
// Tensors may share memory, at the cost of a copy. A bad argument throws before anything is written.
namespace isoloss::ops {

struct UnscaleResult {
  bool non_finite = false;    // an unscaled element is infinite or NaN
  double sum_of_squares = 0;  // of the unscaled elements as they are stored, summed in float64
};

// Multiplies each gradient by `inverse_scale`, which must be finite and positive. With 1 it only reads them.
// Undefined gradients are skipped. An element is multiplied once, however many gradients hold it. The sum counts each
// entry of the list in full, since autograd may give two parameters the same tensor.
UnscaleResult unscale_check_norm(at::TensorList gradients, double inverse_scale);

// The same as scalar tensors, bool and float64, so that the host need not wait for them.
struct StoredUnscaleResult {
  at::Tensor non_finite;
  at::Tensor sum_of_squares;
};

// `inverse_scale` is one float32 number on the device of all the gradients.
StoredUnscaleResult unscale_check_norm(at::TensorList gradients, const at::Tensor& inverse_scale);

// The step of torch.amp.GradScaler, on the device of its three numbers, which are float32, int32 and bool. The scale
// backs off if `non_finite`, and grows after `growth_interval` clean steps in a row.
void update_scale(const at::Tensor& scale, const at::Tensor& clean_steps, const at::Tensor& non_finite,
                  double growth_factor = 2, double backoff_factor = 0.5, int64_t growth_interval = 2000);

// destinations[i] = scale * sources[i], added to destinations[i] if `accumulate`. A pair has one shape and one device,
// but may mix dtypes: the arithmetic is fp32 or better, and is rounded once to the destination's dtype. Sources are
// read as they were before the call, and destinations that overlap are written in their order.
void scale_accumulate(at::TensorList destinations, at::TensorList sources, double scale, bool accumulate);

}  // namespace isoloss::ops
