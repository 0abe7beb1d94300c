isoloss_test(engine engine_test.cpp update_test.cpp in_process_test.cpp losses_test.cpp)
isoloss_use_torch(engine_test PRIVATE)
target_link_libraries(engine_test PRIVATE isoloss::engine isoloss::reference)
