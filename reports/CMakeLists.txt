isoloss_library(reports
  causes.cpp
  files.cpp
  input.cpp
  json.cpp
  json_reader.cpp
  progress.cpp
  report.cpp
  repro.cpp
  terminal.cpp
  words.cpp)
target_link_libraries(isoloss_reports PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
