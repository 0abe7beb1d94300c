add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(ISOLOSS_SANITIZE)
  add_compile_options(-fsanitize=${ISOLOSS_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${ISOLOSS_SANITIZE})
endif()

# isoloss_library(NAME [SHARED] SOURCES... [FOLDER SUBFOLDER]) defines isoloss::NAME from sources in the current folder,
# or in that subfolder of it.
#
# The folder's headers are included as "isoloss/<folder>/...", through a link that only this target and those that link
# it can see. So an include that crosses the layering of docs/development.md does not compile.
function(isoloss_library name)
  cmake_parse_arguments(arg "SHARED" "FOLDER" "" ${ARGN})
  if(arg_SHARED)
    add_library(isoloss_${name} SHARED ${arg_UNPARSED_ARGUMENTS})
  else()
    add_library(isoloss_${name} STATIC ${arg_UNPARSED_ARGUMENTS})
  endif()
  add_library(isoloss::${name} ALIAS isoloss_${name})
  set_target_properties(isoloss_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(isoloss_${name} INTERFACE cxx_std_20)

  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR}/${arg_FOLDER})
  string(REGEX REPLACE "/$" "" folder ${folder})
  string(REPLACE / - root ${folder})
  set(root ${PROJECT_BINARY_DIR}/include/${root})
  get_filename_component(parent ${root}/isoloss/${folder} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${root}/isoloss/${folder} SYMBOLIC)
  target_include_directories(isoloss_${name} PUBLIC $<BUILD_INTERFACE:${root}>)
endfunction()
