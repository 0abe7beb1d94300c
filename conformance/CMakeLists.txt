# The rooms, in the order in which a case passes them. A room sees the headers of those that it uses and no others, and
# it can use only one that stands above it here.
function(room name)
  cmake_parse_arguments(arg "" "" "USES;LIBRARIES" ${ARGN})
  list(TRANSFORM arg_UNPARSED_ARGUMENTS PREPEND ${name}/)
  list(TRANSFORM arg_USES PREPEND isoloss::)
  foreach(used IN LISTS arg_USES)
    if(NOT TARGET ${used})
      message(FATAL_ERROR "The room ${name} uses ${used}, which does not stand above it")
    endif()
  endforeach()
  isoloss_library(${name} ${arg_UNPARSED_ARGUMENTS} FOLDER ${name})
  target_link_libraries(isoloss_${name} PUBLIC ${arg_USES} PRIVATE ${arg_LIBRARIES})
endfunction()

room(case case.cpp loss_case.cpp slices.cpp)

room(trace weights.cpp)

room(objectives objectives.cpp records.cpp
  USES case)

room(subject case_json.cpp interruption.cpp message.cpp process.cpp protocol.cpp subject.cpp
  user_command.cpp worker.cpp
  USES objectives trace
  LIBRARIES isoloss::reports fmt::fmt nlohmann_json::nlohmann_json)

room(generate draw.cpp generators.cpp shrink.cpp
  USES subject
  LIBRARIES rapidcheck)

room(oracle exact_loss.cpp model_oracle.cpp oracle.cpp
  USES subject
  LIBRARIES isoloss::reference)
# Only this room includes Torch, which keeps the others quick to compile.
isoloss_use_torch(isoloss_oracle PRIVATE)

room(judge expectation.cpp judges.cpp loss_trial.cpp own_reference.cpp trial.cpp
  USES generate oracle
  LIBRARIES isoloss::reports fmt::fmt nlohmann_json::nlohmann_json)

room(diagnosis catalogue.cpp coupling.cpp diagnose.cpp differences.cpp divisors.cpp failed_trial.cpp fit.cpp hypotheses.cpp
  kernel_hypotheses.cpp mesh_hypotheses.cpp optimizer_hypotheses.cpp pipeline_hypotheses.cpp precision_hypotheses.cpp
  reweighting.cpp scaling_hypotheses.cpp step_hypotheses.cpp unsplit.cpp weightings.cpp
  USES judge reports
  LIBRARIES fmt::fmt)

room(suites accumulation.cpp features.cpp kernel.cpp mesh.cpp objectives.cpp outputs.cpp pipeline.cpp precision.cpp
  scaling.cpp splits.cpp state.cpp suites.cpp world.cpp
  USES judge
  LIBRARIES isoloss::reports fmt::fmt)

room(run describe.cpp pending_result.cpp runner.cpp selection.cpp checkers.cpp
  USES diagnosis suites
  LIBRARIES fmt::fmt)

room(watch each_rank.cpp factors.cpp gradient_path.cpp logged_loss.cpp model_parts.cpp properties.cpp ranks.cpp
  rules.cpp token_weights.cpp trace_files.cpp
  USES diagnosis
  LIBRARIES fmt::fmt nlohmann_json::nlohmann_json)

room(vary causes.cpp comparison.cpp gradients.cpp logs.cpp samples.cpp splits.cpp
  USES watch
  LIBRARIES fmt::fmt)

room(commands bench.cpp check.cpp check_loss.cpp check_subjects.cpp known_failures.cpp list.cpp
  outputs.cpp paths.cpp probed.cpp project_file.cpp replay.cpp run.cpp saved_reports.cpp shield.cpp side_files.cpp
  subjects.cpp vary.cpp watch.cpp
  USES run vary
  LIBRARIES fmt::fmt nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus)
target_compile_definitions(isoloss_commands PRIVATE ISOLOSS_VERSION="${PROJECT_VERSION}")

# It runs inside the user's processes, and must bring no C++ library into them.
add_library(isoloss_shield SHARED shield/shield.cpp)
target_compile_options(isoloss_shield PRIVATE -fno-exceptions -U_FORTIFY_SOURCE)
target_link_options(isoloss_shield PRIVATE LINKER:--as-needed)
target_link_libraries(isoloss_shield PRIVATE ${CMAKE_DL_LIBS})
