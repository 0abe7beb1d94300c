#pragma once

#include "isoloss/kernels/cross_entropy.h"
#include "isoloss/kernels/multi_tensor.h"
#include "isoloss/kernels/pack.h"
#include "isoloss/kernels/policy.h"
#include "isoloss/kernels/rlhf.h"

namespace isoloss::kernels {

// Every kernel, for one kind of device. Each member comes from the file of its name in cpu/ or cuda/.
struct Backend {
  TargetKernels targets;
  CrossEntropyKernels cross_entropy;
  MultiTensorKernels multi_tensor;
  RlhfKernels rlhf;
  PackKernels pack;
  PolicyKernels policy;
};

// In the library isoloss::kernels.
namespace cpu {

TargetKernels target_kernels();
CrossEntropyKernels cross_entropy_kernels();
MultiTensorKernels multi_tensor_kernels();
RlhfKernels rlhf_kernels();
PackKernels pack_kernels();
PolicyKernels policy_kernels();

inline Backend backend() {
  return {target_kernels(), cross_entropy_kernels(), multi_tensor_kernels(),
          rlhf_kernels(),   pack_kernels(),          policy_kernels()};
}

// Highway's name for the instruction set that the kernels dispatch to.
const char* instruction_set();

}  // namespace cpu

// In the library isoloss::cuda_kernels. A launch that CUDA refuses throws std::runtime_error.
namespace cuda {

TargetKernels target_kernels();
CrossEntropyKernels cross_entropy_kernels();
MultiTensorKernels multi_tensor_kernels();
RlhfKernels rlhf_kernels();
PackKernels pack_kernels();
PolicyKernels policy_kernels();

inline Backend backend() {
  return {target_kernels(), cross_entropy_kernels(), multi_tensor_kernels(),
          rlhf_kernels(),   pack_kernels(),          policy_kernels()};
}

}  // namespace cuda
}  // namespace isoloss::kernels
