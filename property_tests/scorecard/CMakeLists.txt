add_executable(scorecard main.cpp measurements.cpp)
target_link_libraries(scorecard PRIVATE isoloss::run isoloss::subjects CLI11::CLI11 fmt::fmt)
target_compile_definitions(scorecard PRIVATE ISOLOSS_ROOT="${PROJECT_SOURCE_DIR}")

# Seeded samples of both measurements.
add_test(NAME scorecard-faults COMMAND scorecard --seeds 1 --cases 0 --jobs 1)
add_test(NAME scorecard-false-alarms COMMAND scorecard --seeds 0 --cases 1 --jobs 1)
