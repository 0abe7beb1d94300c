add_executable(multi_gpu multi_gpu.cpp)
isoloss_use_torch(multi_gpu PRIVATE)
target_link_libraries(multi_gpu PRIVATE isoloss::engine $<TARGET_NAME_IF_EXISTS:isoloss_nccl>)
if(ISOLOSS_GPU_CHECK)
  return()
endif()

foreach(example post_training rlhf two_heads)
  add_executable(${example} ${example}.cpp)
  isoloss_use_torch(${example} PRIVATE)
  target_link_libraries(${example} PRIVATE isoloss::engine)
endforeach()
target_link_libraries(two_heads PRIVATE CLI11::CLI11)

# A test builds this against an installation. The target is for the linters.
add_executable(one_step EXCLUDE_FROM_ALL outside_project/one_step.cpp)
target_link_libraries(one_step PRIVATE isoloss::engine isoloss::kernels)

if(ISOLOSS_TESTS)
  isoloss_test(examples examples_test.cpp)
  add_dependencies(examples_test post_training rlhf two_heads)
  target_compile_definitions(examples_test PRIVATE
    POST_TRAINING="$<TARGET_FILE:post_training>"
    RLHF="$<TARGET_FILE:rlhf>" TWO_HEADS="$<TARGET_FILE:two_heads>" TEXT_FILE="${PROJECT_SOURCE_DIR}/LICENSE")
endif()
