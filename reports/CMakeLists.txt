isoloss_library(reports
  causes.cpp
  diff.cpp
  diff_output.cpp
  files.cpp
  html/page.cpp
  html/plots.cpp
  json.cpp
  junit.cpp
  known_failures.cpp
  markdown.cpp
  options.cpp
  progress.cpp
  report.cpp
  repro.cpp
  secret_signs.cpp
  secrets.cpp
  terminal.cpp
  unescaped.cpp
  words.cpp)
target_link_libraries(isoloss_reports PRIVATE fmt::fmt nlohmann_json::nlohmann_json pugixml::pugixml)

# The page's template, with its style sheet filled in, becomes a string of the program.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS html/page.mustache html/style.css)
file(READ html/style.css style)
file(READ html/page.mustache page)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(${page})page\"" @ONLY)
target_include_directories(isoloss_reports PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(isoloss_reports SYSTEM PRIVATE ${ISOLOSS_MUSTACHE_DIR})
