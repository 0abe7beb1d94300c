isoloss_library(engine
  comm/call.cpp comm/hub.cpp comm/in_process.cpp comm/thread_limit.cpp
  engine.cpp losses.cpp replicas.cpp window.cpp)
isoloss_use_torch(isoloss_engine PUBLIC)
target_link_libraries(isoloss_engine PRIVATE isoloss::ops ${CMAKE_DL_LIBS})
