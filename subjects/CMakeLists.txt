isoloss_library(subjects case_model.cpp engine_rank.cpp in_process_engine.cpp)
isoloss_use_torch(isoloss_subjects PRIVATE)
target_link_libraries(isoloss_subjects PUBLIC isoloss::cases PRIVATE isoloss::engine)
target_compile_definitions(isoloss_subjects PRIVATE ISOLOSS_VERSION="${PROJECT_VERSION}")
