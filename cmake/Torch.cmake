# LibTorch from the `torch` wheel. Its own TorchConfig.cmake is not used: that demands a CUDA toolkit whenever the wheel
# is a CUDA build, as PyPI's is.
if(SKBUILD)
  set(torch_found ${ISOLOSS_WHEEL_TORCH_DIR} ${ISOLOSS_WHEEL_TORCH_VERSION})
else()
  if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
    set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  endif()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.metadata as m; d = m.distribution('torch'); print(d.locate_file('torch'), d.version, sep=';')"
    OUTPUT_VARIABLE torch_found OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_missing ERROR_QUIET)
  if(torch_missing)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch: install it, or pass -DPython_EXECUTABLE=...")
  endif()
endif()
list(GET torch_found 0 ISOLOSS_TORCH_DIR)
list(GET torch_found 1 ISOLOSS_TORCH_VERSION)
if(ISOLOSS_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "isoloss builds against torch 2.11 or later, but ${Python_EXECUTABLE} has ${ISOLOSS_TORCH_VERSION}")
endif()

include(cmake/TorchTarget.cmake)

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/torch_pch.cpp CONTENT "")
add_library(isoloss_torch_pch OBJECT ${PROJECT_BINARY_DIR}/torch_pch.cpp)
target_link_libraries(isoloss_torch_pch PRIVATE isoloss::torch)
target_precompile_headers(isoloss_torch_pch PRIVATE <torch/types.h> <torch/csrc/distributed/c10d/ProcessGroup.hpp>)

# isoloss_use_torch(TARGET PUBLIC|PRIVATE) links LibTorch and shares one precompiled header of it.
function(isoloss_use_torch target scope)
  target_link_libraries(${target} ${scope} isoloss::torch)
  target_precompile_headers(${target} REUSE_FROM isoloss_torch_pch)
  # The header is compiled as position-independent library code, and GCC rejects it under -fPIE.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF DEFINE_SYMBOL "")
  target_compile_options(${target} PRIVATE -fPIC)
endfunction()

# The Python package compares this with the installed torch before it loads anything.
file(CONFIGURE OUTPUT ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/built-for-torch CONTENT "${ISOLOSS_TORCH_VERSION}\n")
