add_executable(cross_entropy_bench cross_entropy.cpp)
target_link_libraries(cross_entropy_bench PRIVATE isoloss::ops isoloss::kernels isoloss::reference benchmark::benchmark)
isoloss_use_torch(cross_entropy_bench PRIVATE)
