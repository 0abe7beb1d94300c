add_executable(isoloss_cli
  bench.cpp check.cpp check_loss.cpp check_subjects.cpp claimed_files.cpp config.cpp flags.cpp known_failures.cpp
  list.cpp main.cpp outputs.cpp paths.cpp python.cpp replay.cpp run.cpp saved_reports.cpp side_files.cpp subjects.cpp
  variants.cpp)
set_target_properties(isoloss_cli PROPERTIES OUTPUT_NAME isoloss)
target_link_libraries(isoloss_cli PRIVATE
  isoloss::conformance isoloss::subjects CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
target_compile_definitions(isoloss_cli PRIVATE ISOLOSS_VERSION="${PROJECT_VERSION}")
add_dependencies(isoloss_cli isoloss_engine_worker)
