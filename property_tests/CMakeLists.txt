include(GoogleTest)

# isoloss_test(NAME SOURCES...) builds NAME_test. The seed is fixed so that a run can be repeated; set RC_PARAMS and run
# the program itself for others.
function(isoloss_test name)
  add_executable(${name}_test ${ARGN})
  target_link_libraries(${name}_test PRIVATE GTest::gtest_main GTest::gmock rapidcheck)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1" TIMEOUT 900)
endfunction()

add_subdirectory(reference)
add_subdirectory(kernels)
add_subdirectory(simt)
add_subdirectory(engine)
add_subdirectory(conformance)
add_subdirectory(fuzz)
add_subdirectory(scorecard)
