add_executable(scorecard main.cpp measurements.cpp)
target_link_libraries(scorecard PRIVATE isoloss::run isoloss::subjects CLI11::CLI11 fmt::fmt)
target_compile_definitions(scorecard PRIVATE ISOLOSS_ROOT="${PROJECT_SOURCE_DIR}")

# One sample of each measurement. `scripts/test --long` runs them on all planted and right loops.
add_test(NAME scorecard-faults COMMAND scorecard --seeds 1 --cases 0 --jobs 1 --only mean-of-*)
add_test(NAME scorecard-false-alarms COMMAND scorecard --seeds 0 --cases 1 --jobs 1 --only no-mask)
