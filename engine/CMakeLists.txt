isoloss_library(engine
  comm/call.cpp comm/group_store.cpp comm/hub.cpp comm/in_process.cpp comm/product_group.cpp comm/thread_limit.cpp
  atomic_file.cpp buckets.cpp checkpoint.cpp evaluation.cpp grad_scaler.cpp master_weights.cpp means.cpp shares.cpp updater.cpp
  engine.cpp experts.cpp losses.cpp parallel.cpp rlhf.cpp replicas.cpp tensor_peers.cpp window.cpp
  pipeline/executor.cpp pipeline/grid.cpp pipeline/pipeline.cpp pipeline/plan.cpp pipeline/random_replay.cpp
  pipeline/schedule.cpp pipeline/ties.cpp)
isoloss_use_torch(isoloss_engine PUBLIC)
target_link_libraries(isoloss_engine PRIVATE isoloss::ops ${CMAKE_DL_LIBS})

# The wheel's own NCCL, whose header must match the library that Torch loads.
find_path(ISOLOSS_NCCL_INCLUDE nccl.h HINTS ${ISOLOSS_TORCH_DIR}/../nvidia/nccl/include)
if(ISOLOSS_HAS_CUDA AND ISOLOSS_NCCL_INCLUDE)
  isoloss_library(nccl comm/nccl.cpp)
  target_compile_definitions(isoloss_nccl PRIVATE USE_C10D_NCCL INTERFACE ISOLOSS_HAS_NCCL)
  target_include_directories(isoloss_nccl SYSTEM PRIVATE ${ISOLOSS_NCCL_INCLUDE} ${CUDAToolkit_INCLUDE_DIRS})
  # Torch's header includes those of cuBLAS and cuSPARSE, which a small toolkit leaves to the wheel.
  file(GLOB wheel_headers ${ISOLOSS_TORCH_DIR}/../nvidia/*/include)
  list(TRANSFORM wheel_headers PREPEND -idirafter)
  target_compile_options(isoloss_nccl PRIVATE ${wheel_headers})
  target_link_libraries(isoloss_nccl
    PUBLIC isoloss::torch PRIVATE isoloss::engine ${ISOLOSS_TORCH_DIR}/lib/libtorch_cuda.so ${ISOLOSS_TORCH_DIR}/lib/libc10_cuda.so)
endif()
