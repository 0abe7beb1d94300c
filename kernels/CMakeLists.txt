isoloss_library(ops SHARED
  torch/arguments.cpp torch/checks.cpp torch/cross_entropy.cpp torch/devices.cpp torch/head.cpp torch/huge_pages.cpp
  torch/linear_cross_entropy.cpp torch/linear_log_probs.cpp torch/multi_tensor.cpp torch/options.cpp torch/overlap.cpp
  torch/pack.cpp torch/rlhf.cpp torch/scaled.cpp torch/steps.cpp)
isoloss_use_torch(isoloss_ops PUBLIC)

if(NOT ISOLOSS_GPU_CHECK)
  isoloss_library(kernels
    cpu/cross_entropy.cpp cpu/multi_tensor.cpp cpu/pack.cpp cpu/policy.cpp cpu/rlhf.cpp cpu/targets.cpp)
  target_link_libraries(isoloss_kernels PRIVATE hwy::hwy)
  # The kernels see one element as a float, as an integer and as half of a wider one.
  target_compile_options(isoloss_kernels PRIVATE -fno-strict-aliasing)
  # On x86, GCC otherwise emits the exponentials' long chains one after another.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    set_source_files_properties(cpu/cross_entropy.cpp PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
  endif()
  target_sources(isoloss_ops PRIVATE torch/device_cpu.cpp torch/threads.cpp)

  # at::parallel_for expands to OpenMP in its caller. One file gets the flag, since it rules out the precompiled header.
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  set_source_files_properties(torch/threads.cpp
    PROPERTIES COMPILE_FLAGS "${OpenMP_CXX_FLAGS}" SKIP_PRECOMPILE_HEADERS ON)
  # torch.set_num_threads reaches only the OpenMP runtime that the wheel brings.
  file(GLOB openmp_runtime ${ISOLOSS_TORCH_DIR}/lib/libgomp*)
  if(NOT openmp_runtime OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    set(openmp_runtime ${OpenMP_CXX_LIBRARIES})
  endif()
  target_link_libraries(isoloss_ops PRIVATE isoloss::kernels ${openmp_runtime})
endif()

if(ISOLOSS_HAS_CUDA)
  isoloss_library(cuda_kernels
    cuda/cross_entropy.cu cuda/multi_tensor.cu cuda/pack.cu cuda/policy.cu cuda/rlhf.cu cuda/targets.cu)
  # Hidden, so that a program with its own copy of these symbols, as the SIMT tests are, does not replace them.
  set_target_properties(isoloss_cuda_kernels PROPERTIES CUDA_VISIBILITY_PRESET hidden)
  target_sources(isoloss_ops PRIVATE torch/device_cuda.cpp)
  target_link_libraries(isoloss_ops PRIVATE isoloss::cuda_kernels CUDA::cudart_static ${ISOLOSS_TORCH_DIR}/lib/libc10_cuda.so)
endif()
