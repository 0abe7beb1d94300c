isoloss_library(kernels cpu/cross_entropy.cpp cpu/multi_tensor.cpp cpu/pack.cpp)
target_link_libraries(isoloss_kernels PRIVATE hwy::hwy)

isoloss_library(ops SHARED
  torch/arguments.cpp torch/cross_entropy.cpp torch/cross_entropy_cpu.cpp torch/huge_pages.cpp
  torch/multi_tensor.cpp torch/pack.cpp torch/threads.cpp)
isoloss_use_torch(isoloss_ops PUBLIC)

# at::parallel_for expands to OpenMP in its caller. One file gets the flag, since it rules out the precompiled header.
find_package(OpenMP REQUIRED COMPONENTS CXX)
set_source_files_properties(torch/threads.cpp PROPERTIES COMPILE_FLAGS "${OpenMP_CXX_FLAGS}" SKIP_PRECOMPILE_HEADERS ON)
# torch.set_num_threads reaches only the OpenMP runtime that the wheel brings.
file(GLOB openmp_runtime ${ISOLOSS_TORCH_DIR}/lib/libgomp*)
if(NOT openmp_runtime OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(openmp_runtime ${OpenMP_CXX_LIBRARIES})
endif()
target_link_libraries(isoloss_ops PRIVATE isoloss::kernels ${openmp_runtime})
