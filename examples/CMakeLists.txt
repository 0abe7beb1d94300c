foreach(example rlhf two_heads)
  add_executable(${example} ${example}.cpp)
  isoloss_use_torch(${example} PRIVATE)
  target_link_libraries(${example} PRIVATE isoloss::engine)
endforeach()
target_link_libraries(two_heads PRIVATE CLI11::CLI11)

if(ISOLOSS_TESTS)
  isoloss_test(examples examples_test.cpp)
  add_dependencies(examples_test rlhf two_heads)
  target_compile_definitions(examples_test PRIVATE
    RLHF="$<TARGET_FILE:rlhf>" TWO_HEADS="$<TARGET_FILE:two_heads>" TEXT_FILE="${PROJECT_SOURCE_DIR}/LICENSE")
endif()
