isoloss_library(reports
  causes.cpp
  diff.cpp
  diff_output.cpp
  files.cpp
  html/charts.cpp
  html/page.cpp
  input.cpp
  json.cpp
  json_reader.cpp
  junit.cpp
  known_failures.cpp
  markdown.cpp
  markup.cpp
  options.cpp
  progress.cpp
  report.cpp
  repro.cpp
  secret_signs.cpp
  secrets.cpp
  symptoms.cpp
  terminal.cpp
  unescaped.cpp
  words.cpp)
target_link_libraries(isoloss_reports PRIVATE fmt::fmt nlohmann_json::nlohmann_json pugixml::pugixml)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS html/style.css)
file(READ html/style.css style)
file(CONFIGURE OUTPUT style.inc CONTENT [[R"css(@style@)css"]] @ONLY)
target_include_directories(isoloss_reports PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
