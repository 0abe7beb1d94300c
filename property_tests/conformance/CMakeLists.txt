isoloss_test(conformance generators_test.cpp protocol_test.cpp runner_test.cpp scale_test.cpp words_test.cpp)
target_link_libraries(conformance_test PRIVATE isoloss::reports isoloss::run isoloss::subjects)
