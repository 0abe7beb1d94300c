#include "isoloss/kernels/torch/scaled.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "isoloss/kernels/torch/checks.h"
#include "isoloss/kernels/torch/devices.h"
#include "isoloss/kernels/torch/dtype.h"
#include "isoloss/kernels/torch/huge_pages.h"

namespace isoloss::ops {
namespace {

at::Tensor scale(const at::Tensor& input, const at::Tensor& slopes, const std::optional<at::Tensor>& factor) {
  constexpr const char* kOp = "scaled_like";
  check_alike(kOp, {{"input", input, Kind::kKernelReal}, {"slopes", slopes, Kind::kKernelReal}});
  TORCH_CHECK_VALUE(!factor || (factor->numel() == 1 && factor->device() == input.device()), kOp,
                    ": the factor must be one number on ", input.device());
  const OnDevice device(kOp, input.device());
  const at::Tensor dense = slopes.contiguous();
  const at::Tensor out = empty_on_huge_pages(input.sizes(), input.options());
  const kernels::Run run{out.mutable_data_ptr(), dense.const_data_ptr(), out.numel(), *kernel_dtype(out),
                         *kernel_dtype(dense)};
  device->multi_tensor.scale_accumulate({&run, 1}, {.stored = factor ? factor->const_data_ptr<float>() : nullptr},
                                        false, device.queue());
  return out;
}

}  // namespace

at::Tensor scaled_like(const at::Tensor& input, const at::Tensor& slopes, const std::optional<at::Tensor>& factor) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("isoloss::scaled_like", "").typed<decltype(scale)>();
  return op.call(input, slopes, factor);
}

TORCH_LIBRARY_FRAGMENT(isoloss, library) {
  library.def("scaled_like(Tensor input, Tensor slopes, Tensor? factor) -> Tensor");
  library.impl("scaled_like", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, scale));
  library.impl("scaled_like",
               torch::dispatch(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace isoloss::ops
