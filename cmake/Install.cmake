# The wheel's part: the program and what it loads. They find each other side by side, and Torch through the launcher.
if(SKBUILD)
  set(programs isoloss_cli isoloss_engine_worker isoloss_ops isoloss_shield kernels_bench)
  set_target_properties(${programs} PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS ${programs} DESTINATION isoloss/bin COMPONENT wheel)
  install(FILES ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/built-for-torch DESTINATION isoloss/bin COMPONENT wheel)
  return()
endif()

# The C++ libraries, for find_package(isoloss).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/isoloss)

set(libraries isoloss_engine isoloss_kernels isoloss_ops)
if(TARGET isoloss_nccl)
  list(APPEND libraries isoloss_nccl)
endif()
if(TARGET hwy)
  list(APPEND libraries hwy)  # It was fetched, so the system has none.
endif()
set_target_properties(isoloss_ops PROPERTIES INSTALL_RPATH ${ISOLOSS_TORCH_DIR}/lib)
install(TARGETS ${libraries} EXPORT isoloss INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT isoloss NAMESPACE isoloss:: FILE isolossTargets.cmake DESTINATION ${config_dir})
install(DIRECTORY engine kernels DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/isoloss
  FILES_MATCHING PATTERN *.h PATTERN cpu EXCLUDE PATTERN cuda EXCLUDE)

configure_file(cmake/isolossConfig.cmake.in isolossConfig.cmake @ONLY)
write_basic_package_version_file(isolossConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/isolossConfig.cmake ${PROJECT_BINARY_DIR}/isolossConfigVersion.cmake
  cmake/TorchTarget.cmake DESTINATION ${config_dir})
