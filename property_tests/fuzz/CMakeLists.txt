# scripts/fuzz builds readers.cpp with libFuzzer. This replays its seeds and finds.
isoloss_test(readers inputs_test.cpp readers.cpp)
target_link_libraries(readers_test PRIVATE isoloss::run)
set_tests_properties(readers PROPERTIES WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
