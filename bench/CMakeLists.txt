add_executable(kernels_bench cross_entropy.cpp)
target_link_libraries(kernels_bench PRIVATE isoloss::kernels benchmark::benchmark)
add_dependencies(isoloss_cli kernels_bench)

if(NOT SKBUILD)
  add_executable(engine_step_bench engine_step.cpp)
  target_link_libraries(engine_step_bench PRIVATE isoloss::engine benchmark::benchmark)
  isoloss_use_torch(engine_step_bench PRIVATE)
endif()
