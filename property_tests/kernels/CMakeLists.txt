# What must hold on any back end. ../simt runs the same objects on the CUDA kernels.
add_library(kernel_properties OBJECT
  cross_entropy_test.cpp linear_test.cpp loss_problem.cpp multi_tensor_test.cpp pack_test.cpp policy_test.cpp
  rlhf_test.cpp vocab_parallel_test.cpp)
target_link_libraries(kernel_properties PUBLIC isoloss::engine isoloss::ops isoloss::reference GTest::gmock rapidcheck)
isoloss_use_torch(kernel_properties PRIVATE)

isoloss_test(kernels binding_test.cpp instruction_sets.cpp)
target_link_libraries(kernels_test PRIVATE kernel_properties isoloss::kernels hwy::hwy)
isoloss_use_torch(kernels_test PRIVATE)
