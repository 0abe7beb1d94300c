# The CUDA kernels' own source, compiled for the host against the shim in cuda/. Their stacks are fibres, which
# AddressSanitizer does not follow, so it watches the heap and shared memory only.
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
if(ISOLOSS_SANITIZE MATCHES thread)
  return()
endif()

# simt_kernels(TARGET NAMES...)
function(simt_kernels target)
  foreach(name IN LISTS ARGN)
    file(CONFIGURE OUTPUT ${name}.cpp CONTENT "#include \"isoloss/kernels/cuda/${name}.cu\"\n")
    list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  endforeach()
  add_library(${target} OBJECT ${sources})
  target_include_directories(${target} PRIVATE cuda ${PROJECT_BINARY_DIR}/include/kernels)
  target_compile_options(${target} PRIVATE ${sanitizers} --param=asan-stack=0 -fno-strict-aliasing -Wno-unknown-pragmas)
endfunction()

simt_kernels(simt_rows cross_entropy)
simt_kernels(simt_others multi_tensor pack policy rlhf targets)

add_library(simt_shim OBJECT block.cpp conversions.cpp thread_orders.cpp)
target_include_directories(simt_shim PRIVATE cuda)
target_link_libraries(simt_shim PUBLIC isoloss::ops Boost::context GTest::gtest rapidcheck)
target_link_options(simt_shim INTERFACE ${sanitizers})
isoloss_use_torch(simt_shim PRIVATE)

isoloss_test(simt capture_test.cpp row_shapes_test.cpp traps_test.cpp)
target_link_libraries(simt_test PRIVATE kernel_properties simt_rows simt_others simt_shim)
isoloss_use_torch(simt_test PRIVATE)

# The same with a planted fault: the last element of a row's ends is left out.
set(header ${PROJECT_SOURCE_DIR}/kernels/cuda/load_store.cuh)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(READ ${header} text)
string(REPLACE "i < size - body;" "i < size - body - 1;" text "${text}")
file(CONFIGURE OUTPUT short_tail/isoloss/kernels/cuda/load_store.cuh CONTENT "${text}" @ONLY)
simt_kernels(simt_short_rows cross_entropy)
target_include_directories(simt_short_rows BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/short_tail)
add_executable(simt_short_tail)
target_link_libraries(simt_short_tail PRIVATE kernel_properties simt_short_rows simt_others simt_shim GTest::gtest_main)

add_test(NAME simt-planted-faults
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/planted.py ${PROJECT_SOURCE_DIR}/kernels/cuda
          $<TARGET_FILE:simt_test> $<TARGET_FILE:simt_short_tail>)
set_tests_properties(simt simt-planted-faults PROPERTIES LABELS simt)
