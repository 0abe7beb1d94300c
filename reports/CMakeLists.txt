isoloss_library(reports files.cpp json.cpp progress.cpp report.cpp terminal.cpp words.cpp)
target_link_libraries(isoloss_reports PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
