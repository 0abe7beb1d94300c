add_executable(cross_entropy_bench cross_entropy.cpp)
target_link_libraries(cross_entropy_bench PRIVATE isoloss::ops isoloss::kernels isoloss::reference benchmark::benchmark)
isoloss_use_torch(cross_entropy_bench PRIVATE)

add_executable(engine_step_bench engine_step.cpp)
target_link_libraries(engine_step_bench PRIVATE isoloss::engine benchmark::benchmark)
isoloss_use_torch(engine_step_bench PRIVATE)
