# Only the oracle includes Torch, which keeps the rest quick to compile.
isoloss_library(oracle kernel/exact.cpp oracle.cpp)
isoloss_use_torch(isoloss_oracle PRIVATE)
target_link_libraries(isoloss_oracle PRIVATE isoloss::reference isoloss::cases)

# What a subject needs to know: cases, observations and their spelling on the wire.
isoloss_library(cases case.cpp case_json.cpp interruption.cpp objective.cpp protocol.cpp scratch.cpp subject.cpp validity.cpp
  weights.cpp)
target_link_libraries(isoloss_cases PRIVATE nlohmann_json::nlohmann_json)

isoloss_library(conformance
  describe.cpp
  diagnosis/catalogue.cpp
  diagnosis/diagnose.cpp
  diagnosis/differences.cpp
  diagnosis/divisors.cpp
  diagnosis/fit.cpp
  diagnosis/hypotheses.cpp
  diagnosis/inquiry.cpp
  diagnosis/kernel_hypotheses.cpp
  diagnosis/optimizer_hypotheses.cpp
  diagnosis/pipeline_hypotheses.cpp
  diagnosis/precision_hypotheses.cpp
  diagnosis/reweighting.cpp
  diagnosis/scaling_hypotheses.cpp
  diagnosis/step_hypotheses.cpp
  diagnosis/unsplit.cpp
  diagnosis/weightings.cpp
  draw.cpp
  expectation.cpp
  generators.cpp
  investigation.cpp
  judges.cpp
  kernel/loss_case.cpp
  kernel/loss_function.cpp
  kernel/loss_runner.cpp
  kernel/loss_trial.cpp
  lab.cpp
  property.cpp
  runner.cpp
  selection.cpp
  shrink.cpp
  suites/accumulation.cpp
  suites/features.cpp
  suites/kernel.cpp
  suites/objectives.cpp
  suites/outputs.cpp
  suites/pipeline.cpp
  suites/precision.cpp
  suites/scaling.cpp
  suites/splits.cpp
  suites/state.cpp
  suites/suites.cpp
  suites/world.cpp
  trial.cpp
  worker/model_oracle.cpp
  worker/process.cpp
  worker/worker.cpp)
target_link_libraries(isoloss_conformance
  PUBLIC isoloss::cases isoloss::reports
  PRIVATE isoloss::oracle fmt::fmt nlohmann_json::nlohmann_json rapidcheck)
