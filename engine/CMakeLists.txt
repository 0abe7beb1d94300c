isoloss_library(engine
  comm/call.cpp comm/hub.cpp comm/in_process.cpp comm/thread_limit.cpp
  atomic_file.cpp buckets.cpp checkpoint.cpp evaluation.cpp grad_scaler.cpp master_weights.cpp means.cpp shares.cpp updater.cpp
  engine.cpp losses.cpp rlhf.cpp replicas.cpp window.cpp
  pipeline/executor.cpp pipeline/grid.cpp pipeline/pipeline.cpp pipeline/plan.cpp pipeline/random_replay.cpp
  pipeline/schedule.cpp pipeline/ties.cpp)
isoloss_use_torch(isoloss_engine PUBLIC)
target_link_libraries(isoloss_engine PRIVATE isoloss::ops ${CMAKE_DL_LIBS})
