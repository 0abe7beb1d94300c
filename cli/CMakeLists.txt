add_executable(isoloss_cli check.cpp list.cpp main.cpp python.cpp subjects.cpp)
set_target_properties(isoloss_cli PROPERTIES OUTPUT_NAME isoloss)
target_link_libraries(isoloss_cli PRIVATE isoloss::conformance isoloss::subjects CLI11::CLI11 fmt::fmt)
target_compile_definitions(isoloss_cli PRIVATE ISOLOSS_VERSION="${PROJECT_VERSION}")
