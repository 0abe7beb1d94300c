isoloss_test(kernels binding_test.cpp cross_entropy_test.cpp multi_tensor_test.cpp pack_test.cpp)
target_link_libraries(kernels_test PRIVATE isoloss::ops isoloss::kernels isoloss::reference hwy::hwy)
isoloss_use_torch(kernels_test PRIVATE)
