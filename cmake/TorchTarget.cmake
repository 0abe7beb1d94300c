# isoloss::torch, from the package folder ISOLOSS_TORCH_DIR.
add_library(isoloss::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(isoloss::torch INTERFACE
  ${ISOLOSS_TORCH_DIR}/include ${ISOLOSS_TORCH_DIR}/include/torch/csrc/api/include)
target_link_libraries(isoloss::torch INTERFACE
  ${ISOLOSS_TORCH_DIR}/lib/libtorch_cpu.so ${ISOLOSS_TORCH_DIR}/lib/libc10.so Threads::Threads)
