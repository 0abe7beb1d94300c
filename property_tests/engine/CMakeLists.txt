isoloss_test(engine
  engine_test.cpp update_test.cpp group_store_test.cpp in_process_test.cpp losses_test.cpp parallel_test.cpp
  pipeline_test.cpp)
isoloss_use_torch(engine_test PRIVATE)
target_link_libraries(engine_test PRIVATE isoloss::engine isoloss::reference)
set_tests_properties(engine PROPERTIES WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

add_library(pipeline_gloo_rank MODULE pipeline_gloo_rank.cpp)
isoloss_use_torch(pipeline_gloo_rank PRIVATE)
target_link_libraries(pipeline_gloo_rank PRIVATE isoloss::engine)
add_test(NAME pipeline_gloo
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/pipeline_gloo.py $<TARGET_FILE:pipeline_gloo_rank>)
set_tests_properties(pipeline_gloo PROPERTIES TIMEOUT 180)
