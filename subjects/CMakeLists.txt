isoloss_library(subjects batch.cpp case_loss.cpp case_model.cpp engine_rank.cpp in_process_engine.cpp stages.cpp)
isoloss_use_torch(isoloss_subjects PRIVATE)
target_link_libraries(isoloss_subjects PUBLIC isoloss::subject PRIVATE isoloss::engine)
target_compile_definitions(isoloss_subjects PRIVATE ISOLOSS_VERSION="${PROJECT_VERSION}")

add_library(isoloss_engine_worker SHARED engine_worker.cpp)
isoloss_use_torch(isoloss_engine_worker PRIVATE)
target_link_libraries(isoloss_engine_worker PRIVATE isoloss::subjects isoloss::engine)
